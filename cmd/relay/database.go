package main

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

type databaseSettings struct {
	URL config.Secret `envconfig:"RELAY_DATABASE_URL" needed:"true" form:"postgres" expect:"a PostgreSQL URL or keyword=value string" desc:"The database that holds the outbox or the inbox. It may be a transaction pooler."`
}

func databaseAddress(url *config.Secret) (outboxdb.Address, error) {
	text, _, err := url.Postgres()
	return outboxdb.Address{URL: text, BeforeConnect: url.RefreshLogin}, err
}

// newPool does not connect. The name shows in pg_stat_activity.
func newPool(url *config.Secret, name string) (*pgxpool.Pool, error) {
	address, err := databaseAddress(url)
	if err != nil {
		return nil, err
	}
	return address.CommandPool(name)
}

// withSchema opens the database at url for as long as use takes, once it has
// checked that the schema "outbox" or "inbox" is there. For "" it picks the outbox,
// unless there is only an inbox.
func withSchema(ctx context.Context, url *config.Secret, schema string, use func(*pgxpool.Pool) error) error {
	pool, err := newPool(url, "relay command")
	if err != nil {
		return err
	}
	defer pool.Close()
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	if schema == "" {
		var inboxOnly bool
		inboxOnly, err = migrate.OnlyInbox(ctx, pool)
		schema = map[bool]string{false: "outbox", true: "inbox"}[inboxOnly]
	}
	if err == nil {
		err = migrate.Check(ctx, pool, schema)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", url.Source(), err)
	}
	return use(pool)
}

// withDatabase is withSchema for RELAY_DATABASE_URL.
func withDatabase(ctx context.Context, schema string, use func(*pgxpool.Pool) error) error {
	var database databaseSettings
	if _, err := loadSettings(&database); err != nil {
		return err
	}
	return withSchema(ctx, &database.URL, schema, use)
}
