// Package source carries the name of a broker from its consumer to the inbox's spans.
package source

import "context"

type key struct{}

// With names the broker, as OpenTelemetry's messaging.system does.
func With(ctx context.Context, system string) context.Context {
	return context.WithValue(ctx, key{}, system)
}

// Of returns the name that With gave, or "outbox" for a source of the program's own.
func Of(ctx context.Context) string {
	if system, ok := ctx.Value(key{}).(string); ok {
		return system
	}
	return "outbox"
}
