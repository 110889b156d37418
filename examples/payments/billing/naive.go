package main

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/inbox"
)

// naive is what not to copy. It acknowledges only after its commit, so it loses
// nothing, but it runs the handler for every delivery, with no idempotency key.
type naive struct {
	pool    *pgxpool.Pool
	handler inbox.Handler
}

func (n naive) Process(ctx context.Context, m inbox.Message) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	defer cancel()
	return pgx.BeginFunc(ctx, n.pool, func(tx pgx.Tx) error { return n.handler(ctx, tx, m) })
}

func (naive) Run(ctx context.Context) error {
	<-ctx.Done()
	return nil
}
