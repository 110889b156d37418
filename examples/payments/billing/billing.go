package main

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/inbox"
)

const timeout = 30 * time.Second

// The table has no unique key, so that a second effect would show.
func createTable(ctx context.Context, pool *pgxpool.Pool) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := pool.Exec(ctx, `
		SELECT pg_advisory_xact_lock(hashtext('create payments'));
		CREATE TABLE IF NOT EXISTS payments (order_id bigint NOT NULL, cents integer NOT NULL, charge_id bigint NOT NULL)`)
	return err
}

type billing struct{ cards cards }

// capture has two effects. The inbox's claim keeps the row from being written
// twice. No transaction can undo the charge, so the idempotency key covers that.
func (b billing) capture(ctx context.Context, tx pgx.Tx, m inbox.Message) error {
	if m.Type != "order.paid" {
		return nil
	}
	var order struct {
		ID    int64 `json:"id"`
		Cents int   `json:"cents"`
	}
	if err := json.Unmarshal(m.Body, &order); err != nil {
		return fmt.Errorf("%w: the body is not an order: %w", inbox.ErrPermanent, err)
	}
	chargeID, err := b.cards.charge(ctx, m.IdempotencyKey, order.ID, order.Cents)
	if err != nil {
		return err
	}
	_, err = tx.Exec(ctx, "INSERT INTO payments (order_id, cents, charge_id) VALUES ($1, $2, $3)", order.ID, order.Cents, chargeID)
	return err
}
