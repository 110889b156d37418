package redis_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/redis"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

type five []*testenv.Redis

func startFive(t *testing.T) (servers five) {
	t.Parallel()
	for range 5 {
		servers = append(servers, ownRedis(t))
	}
	return servers
}

func (f five) addrs() (all []string) {
	for _, server := range f {
		all = append(all, server.Addr())
	}
	return all
}

func (f five) kill(t *testing.T) {
	for _, server := range f {
		require.NoError(t, server.Kill())
	}
}

func (f five) start(t *testing.T) {
	for _, server := range f {
		require.NoError(t, server.Start(t.Context()))
	}
}

func redlockConsumer(t *testing.T, addrs []string, config redis.Config, handler redis.Handler) *consumer {
	var clients []goredis.UniversalClient
	for _, addr := range addrs {
		clients = append(clients, connect(t, addr))
	}
	return counted(t, config, handler, func(config redis.Config, handler redis.Handler) (*redis.Inbox, error) {
		return redis.NewRedlock(clients, config, handler)
	})
}

func TestRedlockRivalsRunEachMessageOnce(t *testing.T) {
	servers := startFive(t)
	var results []<-chan error
	var rivals []*consumer
	for range 3 {
		c := redlockConsumer(t, servers.addrs(), redis.Config{}, nil)
		rivals = append(rivals, c)
		for i := range 20 {
			results = append(results, c.start(message(fmt.Sprint(i), "body")))
		}
	}
	for _, result := range results {
		require.NoError(t, receive(t, result))
	}
	assert.EqualValues(t, 20, rivals[0].runs.Load()+rivals[1].runs.Load()+rivals[2].runs.Load())
}

func TestRedlockGoesOnWithAMinorityDownAndWaitsWithoutAMajority(t *testing.T) {
	servers := startFive(t)
	c := redlockConsumer(t, servers.addrs(), redis.Config{}, func(_ context.Context, m inbox.Message) error {
		if m.ID == "bad" {
			return inbox.ErrPermanent
		}
		return nil
	})
	servers[:2].kill(t)
	c.process(message("a", "1"), message("bad", "1"))
	require.EqualValues(t, 2, c.runs.Load())

	// Of the three that are up now, only one has seen those messages.
	servers[:2].start(t)
	servers[3:].kill(t)
	c.process(message("a", "1"), message("a", "another body"))
	require.EqualValues(t, 2, c.runs.Load())
	parked := c.parked()
	require.Len(t, parked, 2)
	require.NoError(t, c.Discard(patient(t), parked["failed"].ID))
	require.NoError(t, c.Discard(patient(t), parked["conflict"].ID))
	require.Empty(t, c.parked())

	servers[2:3].kill(t)
	short, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	require.ErrorIs(t, c.Process(short, message("b", "2")), context.DeadlineExceeded)
	require.EqualValues(t, 2, c.runs.Load(), "nothing runs on a minority")
	for _, err := range c.Parked(t.Context()) {
		require.Error(t, err)
	}
	waiting := c.start(message("b", "2"))
	servers[4:].start(t)
	require.NoError(t, receive(t, waiting))
	c.process(message("a", "1"), message("b", "2"), message("bad", "1"))
	assert.EqualValues(t, 3, c.runs.Load())
}

func TestRedlockIsNotHeldUpByAFrozenMinority(t *testing.T) {
	servers := startFive(t)
	c := redlockConsumer(t, servers.addrs(), redis.Config{}, nil)
	for _, server := range servers[:2] {
		require.NoError(t, server.Freeze())
	}
	c.process(message("a", "1"), message("a", "1"))
	assert.EqualValues(t, 1, c.runs.Load())
}

// The limit that the manual states: the holder is told, but its effect can still come second.
func TestRedlockHolderThatPausesPastItsLeaseIsOvertakenAndTold(t *testing.T) {
	servers := startFive(t)
	var links []*testenv.Proxy
	var addrs []string
	for _, addr := range servers.addrs() {
		links = append(links, testenv.NewProxy(t, addr))
		addrs = append(addrs, links[len(links)-1].Addr())
	}
	config := redis.Config{Lease: 2 * time.Second}
	started, resume, told := make(chan bool, 1), make(chan bool), make(chan error, 1)
	paused := redlockConsumer(t, addrs, config, func(ctx context.Context, _ inbox.Message) error {
		started <- true
		<-resume
		told <- context.Cause(ctx)
		return nil
	})
	result := paused.start(message("a", "1"))
	receive(t, started)
	for _, link := range links {
		link.Freeze()
	}
	rival := redlockConsumer(t, servers.addrs(), config, nil)
	rival.process(message("a", "1"))
	for _, link := range links {
		link.Thaw()
	}
	close(resume)
	require.ErrorIs(t, receive(t, told), redis.ErrLeaseLost)
	require.NoError(t, receive(t, result))
	assert.Equal(t, []int{1, 1, 0, 1}, []int{int(paused.runs.Load()), int(rival.runs.Load()), paused.count("processed"), paused.count("duplicates")})
}

func TestRedlockKeepsALongHandlersLeaseAndRetriesAParkedMessage(t *testing.T) {
	servers := startFive(t)
	var mended atomic.Bool
	config := redis.Config{Lease: 3 * time.Second, MaxAttempts: 2}
	rival := redlockConsumer(t, servers.addrs(), config, nil)
	c := redlockConsumer(t, servers.addrs(), config, func(ctx context.Context, m inbox.Message) error {
		if !mended.Load() {
			return errors.New("not yet")
		}
		short, cancel := context.WithTimeout(ctx, 4*time.Second)
		defer cancel()
		assert.Error(t, rival.Process(short, m))
		return nil
	})
	c.process(message("a", "1"))
	mended.Store(true)
	require.NoError(t, c.Retry(patient(t), c.parked()["failed"].ID))
	assert.Equal(t, []int32{3, 0}, []int32{c.runs.Load(), rival.runs.Load()})
}

func TestRedlockNeedsThreeDifferentServers(t *testing.T) {
	a, b := connect(t, "127.0.0.1:1"), connect(t, "127.0.0.1:2") // never dialled
	for want, clients := range map[string][]goredis.UniversalClient{
		"at least three": {a, b}, "twice": {a, b, connect(t, "127.0.0.1:1")}, "nil": {a, b, nil},
	} {
		_, err := redis.NewRedlock(clients, redis.Config{Consumer: "mail"}, func(context.Context, inbox.Message) error { return nil })
		assert.ErrorContains(t, err, want)
	}
}

func TestTheCacheFollowsASentinelFailover(t *testing.T) {
	t.Parallel()
	primary := ownRedis(t, "repl-diskless-sync-delay 0")
	replica := ownRedis(t, "replicaof "+strings.Replace(primary.Addr(), ":", " ", 1))
	eventually := func(what string, check func() bool) {
		require.Eventually(t, check, time.Minute, 50*time.Millisecond, what)
	}
	direct := connect(t, primary.Addr())
	eventually("the replica to attach", func() bool { return strings.Contains(direct.Info(t.Context()).Val(), "state=online") })
	sentinel, err := testenv.StartSentinel(t.Context(), primary)
	require.NoError(t, err)
	t.Cleanup(sentinel.Close)
	eventually("the Sentinel to find it", func() bool { return strings.Contains(sentinel.Log(), "+slave") })

	client := goredis.NewFailoverClient(&goredis.FailoverOptions{MasterName: "main", SentinelAddrs: []string{sentinel.Addr()}})
	t.Cleanup(func() { _ = client.Close() })
	cache, err := redis.NewCache(client, redis.CacheConfig{Timeout: time.Second, Rest: 100 * time.Millisecond, Logger: quiet})
	require.NoError(t, err)
	remembers := func(id string) bool {
		cache.Remember(t.Context(), "billing", id, "digest")
		_, known := cache.Lookup(t.Context(), "billing", id)
		return known
	}
	copied := connect(t, replica.Addr())
	eventually("a claim on the replica", func() bool { return remembers("before") && copied.DBSize(t.Context()).Val() == 1 })

	require.NoError(t, primary.Kill())
	_, known := cache.Lookup(t.Context(), "billing", "never seen")
	assert.False(t, known)
	eventually("the new primary", func() bool { return remembers("after") })
	eventually("the earlier claim", func() bool { _, known := cache.Lookup(t.Context(), "billing", "before"); return known })
	assert.EqualValues(t, 2, copied.DBSize(t.Context()).Val())
}
