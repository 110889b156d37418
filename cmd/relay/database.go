package main

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
)

// newPool makes a small pool that also works through a transaction pooler. It
// does not connect. The name shows in pg_stat_activity.
func newPool(url *config.Secret, name string) (*pgxpool.Pool, error) {
	text, _, err := url.Postgres()
	if err != nil {
		return nil, err
	}
	poolConfig, err := pgxpool.ParseConfig(text)
	if err != nil {
		return nil, fmt.Errorf("%s is not valid", url.Source()) // pgx would quote it
	}
	poolConfig.MaxConns, poolConfig.MinConns, poolConfig.MaxConnIdleTime = 2, 0, time.Minute
	poolConfig.PingTimeout = 5 * time.Second
	poolConfig.BeforeConnect = url.RefreshLogin
	conn := poolConfig.ConnConfig
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, 10*time.Second)
	conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	conn.RuntimeParams["application_name"] = name
	conn.RuntimeParams["client_encoding"] = "UTF8"
	return pgxpool.NewWithConfig(context.Background(), poolConfig)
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
