package outbox_test

import (
	"context"
	"database/sql"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/outbox"
)

func ExampleEnqueue() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	// The order and its message commit together, or neither does.
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `INSERT INTO orders (id) VALUES (42)`); err != nil {
			return err
		}
		_, err := outbox.Enqueue(ctx, tx, outbox.Message{
			Topic:   "orders.created",
			Key:     "order-42",
			Payload: []byte(`{"id":42}`),
		})
		return err
	})
	if err != nil {
		log.Print(err)
	}
}

func ExampleEnqueueSQL() {
	ship := func(ctx context.Context, db *sql.DB) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }()

		if _, err := tx.ExecContext(ctx, `UPDATE orders SET shipped = true WHERE id = 42`); err != nil {
			return err
		}
		_, err = outbox.EnqueueSQL(ctx, tx,
			outbox.Message{Topic: "orders.packed", Key: "order-42", Payload: []byte(`{"id":42}`)},
			outbox.Message{Topic: "orders.shipped", Key: "order-42", Payload: []byte(`{"id":42}`)})
		if err != nil {
			return err
		}
		return tx.Commit()
	}

	db, err := sql.Open("pgx", os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	if err := ship(context.Background(), db); err != nil {
		log.Print(err)
	}
}
