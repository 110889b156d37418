// Package redis uses Redis or Valkey for the inbox, in two ways.
//
// A [Cache] stands in front of an inbox in Postgres and spares it most
// duplicates. Postgres still decides, so the guarantee stays the same.
//
// An [Inbox] stands alone, for effects that have no database, on one server or
// with a Redlock on several. No transaction joins the effect to its mark, so a
// crash between the two repeats the effect.
package redis

import (
	"context"
	"errors"
	"time"

	goredis "github.com/redis/go-redis/v9"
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

// majority calls every server, and returns the first answers that make up a
// majority. The other calls go on, so that a slow server still gets each write.
func majority[T any](ctx context.Context, servers []goredis.UniversalClient, call func(context.Context, goredis.UniversalClient) (T, error)) ([]T, error) {
	type result struct {
		value T
		err   error
	}
	results := make(chan result, len(servers))
	for _, server := range servers {
		go func() {
			value, err := within(context.WithoutCancel(ctx), callTimeout, func(ctx context.Context) (T, error) { return call(ctx, server) })
			results <- result{value, err}
		}()
	}
	var values []T
	var failures []error
	for len(values) <= len(servers)/2 {
		if r := <-results; r.err == nil {
			values = append(values, r.value)
		} else if failures = append(failures, r.err); noMajority(len(failures), servers) {
			return nil, errors.Join(failures...)
		}
	}
	return values, nil
}

func noMajority(failures int, servers []goredis.UniversalClient) bool {
	return 2*failures >= len(servers)
}
