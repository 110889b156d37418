// Package redis uses Redis or Valkey for the inbox, in two ways.
//
// A [Cache] stands in front of an inbox in Postgres and spares it most
// duplicates. Postgres still decides, so the guarantee stays the same.
//
// An [Inbox] stands alone, for effects that have no database. No transaction
// joins the effect to its mark, so a crash between the two repeats the effect.
package redis

import (
	"context"
	"time"
)

const defaultPrefix = "outbox-inbox:"

// within waits for call no longer than timeout. A go-redis client ignores its
// context while it reads, unless it was made with ContextTimeoutEnabled.
func within[T any](ctx context.Context, timeout time.Duration, call func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		value, err := call(ctx)
		done <- result{value, err}
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		return *new(T), ctx.Err()
	}
}
