package rabbitmq_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/rabbitmq"
)

func TestNewNamesMistakesWithoutThePassword(t *testing.T) {
	good := []string{"amqp://u:hunter2@127.0.0.1"}
	for reason, configs := range map[string][]rabbitmq.Config{
		"no RabbitMQ URL": {{}},
		"URL 1: expected amqp://": {
			{URLs: []string{"http://u:hunter2@127.0.0.1"}},
			{URLs: []string{"u:hunter2@127.0.0.1"}},
			{URLs: []string{"amqp://u:hunter2@"}},
			{URLs: []string{"amqp://u:hunter2%zz@127.0.0.1"}},
			{URLs: []string{"amqp://u:hunter2/x@127.0.0.1"}},
			{URLs: []string{"amqp://hunter2:12/x@127.0.0.1"}},
			{URLs: []string{"amqp://u:12#hunter2@127.0.0.1"}},
		},
		"URL 2: auth_mechanism":       {{URLs: []string{good[0], good[0] + "?auth_mechanism=hunter2"}}},
		"write amqps://":              {{URLs: good, TLS: &tls.Config{}}},
		"must be whole words":         {{URLs: good, AllowUnrouted: []string{"audit*"}}},
		"exchange name has 256 bytes": {{URLs: good, Exchange: strings.Repeat("x", 256)}},
	} {
		for _, cfg := range configs {
			_, err := rabbitmq.New(cfg)
			require.ErrorContains(t, err, reason, cfg.URLs)
			require.NotContains(t, err.Error(), "hunter2")
		}
	}
}

// Not parallel: an alarm blocks the whole broker.
func TestMemoryAlarm(t *testing.T) {
	v := newVhost(t)
	v.queue("q", nil)
	sink := newSink(t, rabbitmq.Config{}, v.url)
	deliver(t, sink, messages(1, "q"))

	clearAlarm := func() { ctl(t, "set_vm_memory_high_watermark", "0.6") }
	ctl(t, "set_vm_memory_high_watermark", "absolute", "1")
	t.Cleanup(func() {
		if t.Failed() {
			clearAlarm()
		}
	})
	batch := messages(20, "q")
	for i := range batch {
		batch[i].Body = make([]byte, 512<<10) // enough for the write to get stuck
	}
	eventually(t, "the broker blocks", func() bool {
		results := publish(sink, batch)
		for _, r := range results {
			if r.Outcome != sinks.Confirmed {
				require.Equal(t, sinks.Unknown, r.Outcome)
				require.ErrorIs(t, r.Err, sinks.ErrBlocked)
			}
		}
		return results[len(batch)-1].Err != nil
	})
	require.ErrorIs(t, sink.Ready(t.Context()), sinks.ErrBlocked)
	requireAll(t, sinks.Unknown, "low on memory", publish(sink, batch))

	clearAlarm()
	eventually(t, "the sink is ready", func() bool { return sink.Ready(t.Context()) == nil })
	deliver(t, sink, batch)
	require.Subset(t, v.drainIDs("q"), idsOf(batch))
}

// Not parallel: it counts the goroutines of the whole process.
func TestRepeatedFaultsLeakNothing(t *testing.T) {
	v := newVhost(t)
	v.queue("q", nil)
	proxy := testenv.NewProxy(t, broker.Addr())
	before := goleak.IgnoreCurrent()
	sink := newSink(t, rabbitmq.Config{}, v.via(proxy.Addr()))
	missing := messages(3, "q")
	for i := range missing {
		missing[i].Exchange = "missing"
	}
	for i := range 50 {
		requireAll(t, sinks.Confirmed, "", pastOutage(t, sink, "q"))
		requireAll(t, sinks.Refused, "no exchange", publish(sink, missing))

		require.NoError(t, v.ExchangeDelete("outbox", false, false))
		requireAll(t, sinks.Refused, "NO_ROUTE", publish(sink, messages(3, "q"))) // declared again, but unbound
		require.NoError(t, v.QueueBind("q", "q", "outbox", false, nil))
		deliver(t, sink, messages(3, "q"))
		if i < 49 {
			proxy.Cut()
		}
	}
	eventually(t, "the test's channel and one of the sink's are left", func() bool {
		return strings.Count(ctl(t, "list_channels", "vhost"), v.name) == 2
	})
	require.NoError(t, sink.Close())
	eventually(t, "the sink's goroutines end", func() bool { return goleak.Find(before) == nil })
}

func TestConcurrentCallsReuseTheirConnections(t *testing.T) {
	t.Parallel()
	const calls = 24
	v := newVhost(t)
	v.queue("q", nil)
	var dials atomic.Int32
	sink := newSink(t, rabbitmq.Config{RefreshURLs: func() ([]string, error) { dials.Add(1); return []string{v.url}, nil }}, v.url)
	for range 5 {
		results := make([]sinks.Result, calls)
		var wg sync.WaitGroup
		for i := range calls {
			wg.Go(func() { results[i] = publish(sink, messages(1, "q"))[0] })
		}
		wg.Wait()
		requireAll(t, sinks.Confirmed, "", results)
	}
	require.LessOrEqual(t, dials.Load(), int32(calls))
}

func TestRevokedLoginChargesNobodyAndRotationHeals(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", nil)
	var logs strings.Builder
	var unreadable error
	url := v.user(v.name, "hunter2 /@?", ".*")
	sink := newSink(t, rabbitmq.Config{
		Logger:      slog.New(slog.NewTextHandler(&logs, &slog.HandlerOptions{Level: slog.LevelDebug})),
		RefreshURLs: func() ([]string, error) { return []string{url}, unreadable },
	}, url)
	unreadable = errors.New("the file is being replaced")
	deliver(t, sink, messages(1, "q"))
	unreadable = nil

	api(t, http.MethodDelete, "users/"+v.name, "")
	eventually(t, "the broker drops the connection", func() bool { return sink.Ready(t.Context()) != nil })
	results := publish(sink, messages(3, "q"))
	requireAll(t, sinks.Unknown, "username or password not allowed", results)

	url = "amqp://u:hunter2%zz@" + broker.Addr()
	err := sink.Ready(t.Context())
	require.Error(t, err)

	url = v.user(v.name, "hunter2-rotated", ".*")
	deliver(t, sink, messages(1, "q"))
	require.Contains(t, logs.String(), "the file is being replaced")
	require.NotContains(t, fmt.Sprint(logs.String(), results, err), "hunter2")
}

func TestFailover(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", nil)
	first, second := testenv.NewProxy(t, broker.Addr()), testenv.NewProxy(t, broker.Addr())
	sink := newSink(t, rabbitmq.Config{}, v.via(first.Addr()), v.via(second.Addr()))

	first.Freeze() // takes connections and says nothing
	requireAll(t, sinks.Confirmed, "", pastOutage(t, sink, "q"))

	first.Thaw()
	second.Refuse(true)
	requireAll(t, sinks.Confirmed, "", pastOutage(t, sink, "q"))

	first.Refuse(true)
	requireAll(t, sinks.Unknown, "", publish(sink, messages(1, "q")))
	err := sink.Ready(t.Context())
	require.ErrorContains(t, err, first.Addr())
	require.ErrorContains(t, err, second.Addr())
	require.NotContains(t, err.Error(), "guest")
}

func TestTLS(t *testing.T) {
	t.Parallel()
	require.NoError(t, broker.EnablePlugin(t.Context(), "rabbitmq_auth_mechanism_ssl"))
	v := newVhost(t)
	v.queue("q", nil)
	v.user(testenv.ClientName, "unused", ".*")
	address := fmt.Sprintf("127.0.0.1:%d/%s", tlsPort, v.name)
	withPassword := "amqps://guest:guest@" + address

	trusted := certs.ClientTLS()
	deliver(t, newSink(t, rabbitmq.Config{TLS: trusted}, withPassword), messages(100, "q"))
	require.Empty(t, trusted.ServerName, "the caller's settings were modified")

	// Only the certificate's user is barred from this topic, which shows who logged in.
	api(t, http.MethodPut, "topic-permissions/"+v.name+"/"+testenv.ClientName, `{"exchange":"outbox","write":"^q$","read":"^$"}`)
	files := fmt.Sprintf("?cacertfile=%s&certfile=%s&keyfile=%s", certs.CAFile, certs.ClientCertFile, certs.ClientKeyFile)
	for _, sink := range []sinks.Sink{
		newSink(t, rabbitmq.Config{TLS: trusted}, "amqps://"+address),
		newSink(t, rabbitmq.Config{TLS: trusted}, withPassword+"?auth_mechanism=external"),
		newSink(t, rabbitmq.Config{}, "amqps://"+address+files),
	} {
		deliver(t, sink, messages(1, "q"))
		requireAll(t, sinks.Refused, testenv.ClientName, publish(sink, messages(1, "barred")))
	}

	other, err := testenv.NewCerts(t.TempDir())
	require.NoError(t, err)
	for name, config := range map[string]*tls.Config{
		"no client certificate":    {RootCAs: trusted.RootCAs},
		"wrong client certificate": {RootCAs: trusted.RootCAs, Certificates: other.ClientTLS().Certificates},
		"untrusted server":         {RootCAs: other.ClientTLS().RootCAs, Certificates: trusted.Certificates},
		"wrong server name":        {RootCAs: trusted.RootCAs, Certificates: trusted.Certificates, ServerName: "other.test"},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		sink := newSink(t, rabbitmq.Config{TLS: config}, withPassword)
		require.Error(t, sink.Ready(ctx), name)
		requireAll(t, sinks.Unknown, "connect to RabbitMQ", sink.Publish(ctx, messages(1, "q")))
		cancel()
	}
}
