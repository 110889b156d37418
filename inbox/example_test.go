package inbox_test

import (
	"context"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/inbox"
)

func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	stock, err := inbox.New(pool, inbox.Config{Consumer: "stock"}, func(ctx context.Context, tx pgx.Tx, m inbox.Message) error {
		_, err := tx.Exec(ctx, `UPDATE stock SET count = count - 1 WHERE item = $1`, m.Key)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	// The second delivery changes nothing. A broker's consumer makes these calls for you.
	for range 2 {
		if err := stock.Process(ctx, inbox.Message{ID: "order-42", Key: "teapot"}); err != nil {
			log.Fatal(err)
		}
	}
}
