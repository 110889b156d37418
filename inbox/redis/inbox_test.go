package redis_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/redis"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func shared(t *testing.T) *goredis.Client {
	t.Parallel()
	return connect(t, testenv.SharedRedis(t).Addr())
}

func claimKey(t *testing.T, id string) string {
	return "outbox-inbox:claim:" + inbox.IdempotencyKey(t.Name(), id)
}

func TestRivalsHaveOneEffectWhileTheLeaseIsRenewed(t *testing.T) {
	client := shared(t)
	var effects atomic.Int32
	slow := func(ctx context.Context, m inbox.Message) error {
		assert.Equal(t, inbox.IdempotencyKey(t.Name(), "a"), m.IdempotencyKey)
		if time.Sleep(3 * time.Second); ctx.Err() == nil {
			effects.Add(1)
		}
		return ctx.Err()
	}
	var results []<-chan error
	for range 4 {
		results = append(results, newConsumer(t, client, redis.Config{Lease: 2 * time.Second}, slow).start(message("a", "x")))
	}
	for _, result := range results {
		require.NoError(t, receive(t, result))
	}
	assert.EqualValues(t, 1, effects.Load())
	assert.InDelta(t, 14*24, client.PTTL(t.Context(), claimKey(t, "a")).Val().Hours(), 1)
}

func TestAFailedHandlerLeavesNoMark(t *testing.T) {
	client := shared(t)
	for name, failure := range map[string]redis.Handler{
		"boom":     func(context.Context, inbox.Message) error { return errors.New(strings.Repeat("boom", 50<<10)) },
		"panic":    func(context.Context, inbox.Message) error { panic("oops") },
		"deadline": func(ctx context.Context, _ inbox.Message) error { <-ctx.Done(); return nil },
	} {
		t.Run(name, func(t *testing.T) {
			m := inbox.Message{ID: "a", Key: "\xff", Headers: map[string]string{"h": "\x00\xfe"}, Body: []byte{}}
			broken := newConsumer(t, client, redis.Config{MaxAttempts: 2, Timeout: 10 * time.Millisecond}, failure)
			broken.process(m)
			assert.Equal(t, []int{2, 1, 0}, []int{broken.count("failures"), broken.count("parked"), broken.count("processed")})
			parked := broken.parked()["failed"]
			assert.Equal(t, m, parked.Message)
			assert.Contains(t, parked.Error, name)
			assert.LessOrEqual(t, len(parked.Error), 8000)
			require.ErrorContains(t, broken.Retry(patient(t), parked.ID), "stays parked")

			mended := newConsumer(t, client, redis.Config{}, nil)
			require.NoError(t, mended.Retry(patient(t), parked.ID))
			mended.process(m)
			assert.Equal(t, []int{1, 1}, []int{mended.count("processed"), mended.count("duplicates")})
			require.ErrorIs(t, mended.Retry(patient(t), parked.ID), redis.ErrNotParked)
		})
	}
}

func TestBadInputOnACluster(t *testing.T) {
	t.Parallel()
	bus, err := testenv.FreePort()
	require.NoError(t, err)
	addr := ownRedis(t, "cluster-enabled yes", fmt.Sprint("cluster-port ", bus), "cluster-announce-ip 127.0.0.1").Addr()
	node := connect(t, addr)
	require.NoError(t, node.ClusterAddSlotsRange(t.Context(), 0, 16383).Err())
	require.Eventually(t, func() bool { return strings.Contains(node.ClusterInfo(t.Context()).Val(), "cluster_state:ok") },
		time.Minute, 50*time.Millisecond)
	cluster := goredis.NewClusterClient(&goredis.ClusterOptions{Addrs: []string{addr}})
	defer cluster.Close()

	c := newConsumer(t, cluster, redis.Config{}, nil)
	corrupt := inbox.Message{ID: "b", Headers: map[string]string{sinks.HeaderSHA256: "00"}}
	old := inbox.Message{ID: "c", Headers: map[string]string{sinks.HeaderCreatedAt: "2001-01-01T00:00:00Z", sinks.HeaderReplay: "1"}}
	c.process(message("a", "x"), message("a", "y"), message("a", "y"), message("", "x"), corrupt, old)
	assert.Equal(t, []int{1, 2}, []int{c.count("processed"), c.count("conflicts")})
	parked := c.parked()
	for _, reason := range []string{"conflict", "no_id", "corrupt", "too_old"} {
		require.NoError(t, c.Retry(patient(t), parked[reason].ID), reason)
	}
	assert.EqualValues(t, 5, c.runs.Load())
	assert.Empty(t, c.parked())

	lenient := newConsumer(t, cluster, redis.Config{Identity: inbox.JSONDigest, AllowOldReplays: true}, nil)
	old.ID = "d"
	lenient.process(old, message("", `{"a":1,"b":2}`), message("", `{"b":2, "a":1}`))
	assert.EqualValues(t, 2, lenient.runs.Load())
	assert.Empty(t, lenient.parked())
}

func TestACorruptMessageAndItsSoundCopyHaveOneEffect(t *testing.T) {
	c := newConsumer(t, shared(t), redis.Config{}, nil)
	c.process(inbox.Message{ID: "a", Headers: map[string]string{sinks.HeaderSHA256: "00"}})
	require.NoError(t, c.Retry(patient(t), c.parked()["corrupt"].ID))
	c.process(message("a", "sound"))
	assert.EqualValues(t, 1, c.runs.Load())
	assert.Empty(t, c.parked())
}

func TestDiscardStopsLaterCopiesButNotASoundOne(t *testing.T) {
	client := shared(t)
	broken := newConsumer(t, client, redis.Config{}, func(context.Context, inbox.Message) error { return inbox.ErrPermanent })
	broken.process(message("a", "x"), inbox.Message{ID: "b", Headers: map[string]string{sinks.HeaderSHA256: "00"}})
	assert.EqualValues(t, 1, broken.runs.Load())
	for _, p := range broken.parked() {
		require.NoError(t, broken.Discard(patient(t), p.ID))
	}
	mended := newConsumer(t, client, redis.Config{}, func(_ context.Context, m inbox.Message) error {
		assert.Equal(t, "b", m.ID)
		return nil
	})
	mended.process(message("a", "x"), message("b", "sound"))
	assert.EqualValues(t, 1, mended.runs.Load())
	assert.Empty(t, mended.parked())
}

// busyAnswers counts how often a client is told that someone else has the lease.
type busyAnswers struct{ atomic.Int32 }

func (*busyAnswers) DialHook(next goredis.DialHook) goredis.DialHook { return next }

func (*busyAnswers) ProcessPipelineHook(next goredis.ProcessPipelineHook) goredis.ProcessPipelineHook {
	return next
}

func (b *busyAnswers) ProcessHook(next goredis.ProcessHook) goredis.ProcessHook {
	return func(ctx context.Context, cmd goredis.Cmder) error {
		err := next(ctx, cmd)
		if script, ok := cmd.(*goredis.Cmd); ok && script.Val() == "busy" {
			b.Add(1)
		}
		return err
	}
}

func TestALostLeaseCancelsTheHandlerAndSparesTheNextOwner(t *testing.T) {
	client := shared(t)
	proxy := testenv.NewProxy(t, client.Options().Addr)
	causes, started, finish := make(chan error, 10), make(chan bool, 10), make(chan bool)
	link, busy := connect(t, proxy.Addr()), &busyAnswers{}
	link.AddHook(busy)
	cutOff := newConsumer(t, link, redis.Config{Lease: time.Second, MaxAttempts: 1, Timeout: time.Hour},
		func(ctx context.Context, _ inbox.Message) error {
			proxy.Freeze()
			<-ctx.Done()
			causes <- context.Cause(ctx)
			return nil
		})
	first := cutOff.start(message("a", "x"))
	require.ErrorIs(t, receive(t, causes), redis.ErrLeaseLost)

	second := newConsumer(t, client, redis.Config{Lease: time.Hour, Timeout: time.Hour},
		func(context.Context, inbox.Message) error { started <- true; <-finish; return nil }).start(message("a", "x"))
	receive(t, started)
	proxy.Thaw()
	require.Eventually(t, func() bool { return busy.Load() >= 2 }, time.Minute, 10*time.Millisecond, "it should ask for the lease, and again")
	assert.Empty(t, first)
	assert.EqualValues(t, 1, cutOff.runs.Load())
	close(finish)
	require.NoError(t, errors.Join(receive(t, second), receive(t, first)))
	assert.EqualValues(t, 1, cutOff.runs.Load())
	assert.Empty(t, cutOff.parked())
}

func TestMarksAndParkedMessagesOutliveACrashOfRedis(t *testing.T) {
	t.Parallel()
	server := ownRedis(t)
	c := newConsumer(t, connect(t, server.Addr()), redis.Config{}, nil)
	c.process(message("a", "x"), message("", "no id"))
	require.NoError(t, server.Kill())

	brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, c.Process(brief, message("", "cannot be parked")), context.DeadlineExceeded)
	waiting := c.start(message("b", "x"))
	require.NoError(t, server.Start(t.Context()))
	require.NoError(t, receive(t, waiting))
	c.process(message("a", "x"))
	assert.EqualValues(t, 2, c.runs.Load())
	assert.Equal(t, "no id", string(c.parked()["no_id"].Message.Body))
}

const doomedVariable = "DOOMED_CONSUMER_REDIS"

// runDoomedConsumer handles two messages at once. One kills the process, and
// the other takes long enough to die with it unless they run apart.
func runDoomedConsumer(addr string) {
	in, err := redis.New(goredis.NewClient(&goredis.Options{Addr: addr}),
		redis.Config{Consumer: "TestAMessageThatKillsTheProcessIsParkedAlone", Lease: time.Second},
		func(_ context.Context, m inbox.Message) error {
			if time.Sleep(50 * time.Millisecond); m.ID == "killer" {
				os.Exit(7)
			}
			time.Sleep(100 * time.Millisecond)
			return nil
		})
	if err != nil {
		panic(err)
	}
	var both sync.WaitGroup
	for _, id := range []string{"killer", "bystander"} {
		both.Go(func() { _ = in.Process(context.Background(), message(id, "")) })
	}
	both.Wait()
}

func TestAMessageThatKillsTheProcessIsParkedAlone(t *testing.T) {
	client := shared(t)
	for crashes := 0; ; crashes++ {
		child := exec.CommandContext(patient(t), os.Args[0])
		child.Env = append(os.Environ(), doomedVariable+"="+client.Options().Addr)
		out, err := child.CombinedOutput()
		if err == nil {
			break
		}
		require.Equal(t, 7, child.ProcessState.ExitCode(), string(out))
		require.Less(t, crashes, 3)
	}
	c := newConsumer(t, client, redis.Config{}, nil)
	parked := c.parked()
	require.Len(t, parked, 1)
	assert.Equal(t, "killer", parked["crashed"].Message.ID)
	require.NoError(t, c.Retry(patient(t), parked["crashed"].ID))
	c.process(message("killer", ""), message("bystander", ""))
	assert.EqualValues(t, 1, c.runs.Load())
}

type lines chan string

func (l lines) Write(p []byte) (int, error) { l <- string(p); return len(p), nil }

func TestRunWarnsOfAForgetfulServer(t *testing.T) {
	t.Parallel()
	client, log := connect(t, ownRedis(t, "appendonly no", "maxmemory-policy allkeys-lru").Addr()), make(lines, 10)
	in, err := redis.New(client, redis.Config{Consumer: "c", Logger: slog.New(slog.NewTextHandler(log, nil))},
		func(context.Context, inbox.Message) error { return nil })
	require.NoError(t, err)
	go func() { _ = in.Run(t.Context()) }()
	assert.Contains(t, receive(t, log), "appendonly yes")
	assert.Contains(t, receive(t, log), "noeviction")
}

func TestBadSettingsAreRefused(t *testing.T) {
	client := shared(t)
	_, err := redis.New(client, redis.Config{Lease: 15}, func(context.Context, inbox.Message) error { return nil })
	require.ErrorContains(t, err, "Config.Consumer")
	require.ErrorContains(t, err, "Config.Lease")
	_, err = redis.NewCache(client, redis.CacheConfig{TTL: -1})
	require.ErrorContains(t, err, "TTL")
}
