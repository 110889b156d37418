package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/outbox"
)

const timeout = time.Minute

var errDeclined = errors.New("the card was declined")

// order is both a row of the orders table and the payload of its messages.
type order struct {
	ID      int64  `json:"id"`
	Status  string `json:"status"`
	Cents   int    `json:"cents"`
	Version int    `json:"version"`
}

type shop struct {
	pool        *pgxpool.Pool
	destination string
}

func (s shop) createTable(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// The lock lets several copies of the service start at the same moment.
	_, err := s.pool.Exec(ctx, `
		SELECT pg_advisory_xact_lock(hashtext('create orders'));
		CREATE TABLE IF NOT EXISTS orders (
			id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
			status  text NOT NULL DEFAULT 'placed',
			cents   integer NOT NULL DEFAULT 500 + random() * 9500,
			version integer NOT NULL DEFAULT 1
		)`)
	return err
}

// serve takes one order from placed to shipped, in three transactions.
func (s shop) serve(ctx context.Context, cardIsGood bool) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	var o order
	err := pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		err := tx.QueryRow(ctx, "INSERT INTO orders DEFAULT VALUES RETURNING id, status, cents, version").
			Scan(&o.ID, &o.Status, &o.Cents, &o.Version)
		if err != nil {
			return err
		}
		return s.announce(ctx, tx, o)
	})
	if err != nil {
		return err
	}

	err = pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		if err := s.advance(ctx, tx, o.ID, "paid"); err != nil {
			return err
		}
		if !cardIsGood {
			return errDeclined // rolls back the change and its message together
		}
		return nil
	})
	if errors.Is(err, errDeclined) {
		return nil
	} else if err != nil {
		return err
	}

	return pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error { return s.advance(ctx, tx, o.ID, "shipped") })
}

// advance updates the order before it enqueues. The update locks the row, so
// the order's messages keep their sequence even when writers overlap.
func (s shop) advance(ctx context.Context, tx pgx.Tx, id int64, status string) error {
	o := order{ID: id, Status: status}
	err := tx.QueryRow(ctx, "UPDATE orders SET status = $2, version = version + 1 WHERE id = $1 RETURNING cents, version", id, status).
		Scan(&o.Cents, &o.Version)
	if err != nil {
		return err
	}
	return s.announce(ctx, tx, o)
}

func (s shop) announce(ctx context.Context, tx pgx.Tx, o order) error {
	payload, err := json.Marshal(o)
	if err != nil {
		return err
	}
	_, err = outbox.Enqueue(ctx, tx, outbox.Message{
		Topic:       "orders",
		Key:         fmt.Sprintf("order-%d", o.ID),
		Type:        "order." + o.Status,
		ContentType: "application/json",
		Payload:     payload,
		Destination: s.destination,
	})
	return err
}
