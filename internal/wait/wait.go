// Package wait holds the one way to sleep on a context.
package wait

import (
	"context"
	"time"
)

// For sleeps for d, or until the context ends. It returns the context's error,
// so a nil result means that the caller may go on.
func For(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err()
}
