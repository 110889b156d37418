package main

import (
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestOnlyCommittedChangesAreAnnounced(t *testing.T) {
	ctx := t.Context()
	pool, err := pgxpool.New(ctx, testenv.SharedPostgres(t).NewOutbox(t))
	require.NoError(t, err)
	defer pool.Close()
	shop := shop{pool: pool}
	require.NoError(t, shop.createTable(ctx))

	require.NoError(t, shop.serve(ctx, true))
	require.NoError(t, shop.serve(ctx, false))

	var messages, orders []string
	require.NoError(t, pool.QueryRow(ctx, `SELECT
		ARRAY(SELECT key || ' ' || type FROM outbox.messages ORDER BY seq),
		ARRAY(SELECT status FROM orders ORDER BY id)`).Scan(&messages, &orders))
	assert.Equal(t, []string{"order-1 order.placed", "order-1 order.paid", "order-1 order.shipped", "order-2 order.placed"}, messages)
	assert.Equal(t, []string{"shipped", "placed"}, orders)
}
