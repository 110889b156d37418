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

// newPool does not connect. The name shows in pg_stat_activity.
func newPool(url *config.Secret, name string) (*pgxpool.Pool, error) {
	text, _, err := url.Postgres()
	if err != nil {
		return nil, err
	}
	return outboxdb.Address{URL: text, BeforeConnect: url.RefreshLogin}.CommandPool(name)
}

// connect opens the database at url, and checks that it has the schema
// "outbox" or "inbox". The caller closes the pool.
func connect(ctx context.Context, url *config.Secret, schema string) (*pgxpool.Pool, error) {
	pool, err := newPool(url, "relay command")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	if err := migrate.Check(ctx, pool, schema); err != nil {
		pool.Close()
		return nil, fmt.Errorf("%s: %w", url.Source(), err)
	}
	return pool, nil
}

// connectDatabase is connect for RELAY_DATABASE_URL.
func connectDatabase(ctx context.Context, schema string) (*pgxpool.Pool, error) {
	var database databaseSettings
	_, logErr := startLog()
	if err := mistakes(config.Load(&database), logErr); err != nil {
		return nil, err
	}
	return connect(ctx, &database.URL, schema)
}
