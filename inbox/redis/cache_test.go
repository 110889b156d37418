package redis_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	goredis "github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/redis"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func newCache(t *testing.T, client goredis.UniversalClient, timeout, rest time.Duration) *redis.Cache {
	cache, err := redis.NewCache(client, redis.CacheConfig{Timeout: timeout, Rest: rest, Logger: quiet})
	require.NoError(t, err)
	return cache
}

// diesAfterCommit leaves Redis as a process would that died before it could write there.
type diesAfterCommit struct{ inbox.Cache }

func (diesAfterCommit) Remember(context.Context, string, string, string) {}

func TestPostgresDecidesWhateverHappensToTheCache(t *testing.T) {
	t.Parallel()
	ctx, server := patient(t), ownRedis(t)
	client := connect(t, server.Addr())
	cache := newCache(t, client, time.Minute, time.Hour)
	pool, err := pgxpool.New(ctx, testenv.SharedPostgres(t).NewOutbox(t))
	require.NoError(t, err)
	defer pool.Close()
	_, err = pool.Exec(ctx, `CREATE TABLE effects (id text)`)
	require.NoError(t, err)

	deliver := func(cache inbox.Cache, m inbox.Message, beforeCommit func(pgx.Tx) error) error {
		in, err := inbox.New(pool, inbox.Config{Consumer: "c", Cache: cache, Logger: quiet, RetryMin: time.Millisecond},
			func(ctx context.Context, tx pgx.Tx, m inbox.Message) error {
				_, err := tx.Exec(ctx, `INSERT INTO effects VALUES ($1)`, m.ID)
				if beforeCommit != nil {
					err = errors.Join(err, beforeCommit(tx))
				}
				return err
			})
		require.NoError(t, err)
		return in.Process(ctx, m)
	}
	all := func(ids ...string) {
		for _, id := range ids {
			require.NoError(t, deliver(cache, message(id, "x"), nil))
		}
	}

	// The connection dies before the commit, each time.
	require.NoError(t, deliver(cache, message("a", "x"), func(tx pgx.Tx) error {
		assert.Zero(t, client.DBSize(ctx).Val())
		return tx.Conn().Close(ctx)
	}))
	require.Zero(t, client.DBSize(ctx).Val())
	require.NoError(t, deliver(diesAfterCommit{cache}, message("b", "x"), nil))
	all("a", "b")

	before := pool.Stat().AcquireCount()
	all("a", "b")
	assert.Equal(t, before, pool.Stat().AcquireCount(), "known duplicates need no query")
	assert.InDelta(t, 60, client.TTL(ctx, client.RandomKey(ctx).Val()).Val().Minutes(), 2)
	require.NoError(t, deliver(cache, message("b", "another body"), nil))

	require.NoError(t, client.FlushAll(ctx).Err())
	all("a", "b", "c")
	require.NoError(t, server.Kill())
	all("a", "b", "c", "d", "d")

	var effects, conflicts []string
	require.NoError(t, pool.QueryRow(ctx, `SELECT ARRAY(SELECT id FROM effects ORDER BY id),
		ARRAY(SELECT message_id FROM inbox.parked WHERE reason = 'conflict')`).Scan(&effects, &conflicts))
	assert.Equal(t, []string{"a", "b", "c", "d"}, effects)
	assert.Equal(t, []string{"b"}, conflicts)
}

type countingClient struct {
	*goredis.Client
	gets atomic.Int32
}

func (c *countingClient) Get(ctx context.Context, key string) *goredis.StringCmd {
	c.gets.Add(1)
	return c.Client.Get(ctx, key)
}

func TestAFrozenCacheIsLeftAloneAndComesBack(t *testing.T) {
	t.Parallel()
	server := ownRedis(t)
	// This client by itself would wait for ever.
	client := &countingClient{Client: goredis.NewClient(&goredis.Options{Addr: server.Addr(), ReadTimeout: -1})}
	defer client.Close()
	newCache(t, client, time.Minute, time.Hour).Remember(t.Context(), "c", "0", "digest")
	require.NoError(t, server.Freeze())

	resting, eager := newCache(t, client, 100*time.Millisecond, time.Hour), newCache(t, client, time.Second, time.Millisecond)
	for i := range 1000 {
		_, known := resting.Lookup(t.Context(), "c", fmt.Sprint(i))
		require.False(t, known)
	}
	assert.LessOrEqual(t, client.gets.Load(), int32(1))

	eager.Lookup(t.Context(), "c", "0")
	require.NoError(t, server.Thaw())
	require.Eventually(t, func() bool {
		digest, _ := eager.Lookup(t.Context(), "c", "0")
		return digest == "digest"
	}, time.Minute, 10*time.Millisecond)
	_, known := eager.Lookup(t.Context(), "another consumer", "0")
	assert.False(t, known)
}
