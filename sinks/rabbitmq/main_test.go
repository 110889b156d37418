package rabbitmq_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/rabbitmq"
)

const (
	patience = 60 * time.Second
	maxBody  = 16 << 20
)

var (
	broker  *testenv.RabbitMQ
	certs   *testenv.Certs
	tlsPort int
)

func TestMain(m *testing.M) {
	flag.Parse()
	if flag.Lookup("test.fuzzworker").Value.String() == "true" {
		os.Exit(m.Run()) // the fuzzer's processes need no broker
	}
	if err := runWithBroker(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func runWithBroker(m *testing.M) error {
	workspace, err := testenv.NewWorkspace("certs")
	if err != nil {
		return err
	}
	defer workspace.Close()
	var portErr error
	certs, err = testenv.NewCerts(workspace.Dir())
	tlsPort, portErr = testenv.FreePort()
	if err := errors.Join(err, portErr); err != nil {
		return err
	}
	broker, err = testenv.StartRabbitMQ(context.Background(),
		fmt.Sprint("max_message_size = ", maxBody),
		fmt.Sprint("listeners.ssl.default = 127.0.0.1:", tlsPort),
		"ssl_options.cacertfile = "+certs.CAFile,
		"ssl_options.certfile = "+certs.ServerCertFile,
		"ssl_options.keyfile = "+certs.ServerKeyFile,
		"ssl_options.verify = verify_peer",
		"ssl_options.fail_if_no_peer_cert = true",
		"ssl_cert_login_from = common_name",
		"auth_mechanisms.1 = PLAIN",
		"auth_mechanisms.2 = EXTERNAL",
	)
	if err != nil {
		return err
	}
	defer broker.Close()
	m.Run()
	return nil
}

// vhost is a test's own virtual host, with a channel to arrange and inspect it.
type vhost struct {
	*amqp.Channel
	t    *testing.T
	name string
	url  string
}

func newVhost(t *testing.T) *vhost {
	v := &vhost{t: t, url: broker.NewVhost(t)}
	v.name = strings.TrimPrefix(v.url, broker.URL())
	conn, err := amqp.Dial(v.url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	v.Channel, err = conn.Channel()
	require.NoError(t, err)
	return v
}

// queue declares a queue, and binds it to the outbox exchange by its name.
func (v *vhost) queue(name string, args amqp.Table) {
	require.NoError(v.t, v.ExchangeDeclare("outbox", "topic", true, false, false, false, nil))
	_, err := v.QueueDeclare(name, true, false, false, false, args)
	require.NoError(v.t, err)
	require.NoError(v.t, v.QueueBind(name, name, "outbox", false, nil))
}

// drain takes all that a queue holds.
func (v *vhost) drain(queue string) (all []amqp.Delivery) {
	for {
		d, ok, err := v.Get(queue, true)
		require.NoError(v.t, err)
		if !ok {
			return all
		}
		all = append(all, d)
	}
}

func (v *vhost) drainIDs(queue string) (ids []string) {
	for _, d := range v.drain(queue) {
		ids = append(ids, d.MessageId)
	}
	return ids
}

func (v *vhost) via(addr string) string { return strings.Replace(v.url, broker.Addr(), addr, 1) }

// user adds a user who may only write, to the matching exchanges, and returns its URL.
func (v *vhost) user(name, password, write string) string {
	api(v.t, http.MethodPut, "users/"+name, fmt.Sprintf(`{"password":%q,"tags":""}`, password))
	api(v.t, http.MethodPut, "permissions/"+v.name+"/"+name, fmt.Sprintf(`{"configure":"^$","write":%q,"read":"^$"}`, write))
	return (&url.URL{Scheme: "amqp", User: url.UserPassword(name, password), Host: broker.Addr(), Path: v.name}).String()
}

func api(t *testing.T, method, path, body string) {
	t.Helper()
	_, err := broker.API(t.Context(), method, path, body)
	require.NoError(t, err)
}

func ctl(t *testing.T, args ...string) string {
	t.Helper()
	out, err := broker.Ctl(context.Background(), args...)
	require.NoError(t, err)
	return out
}

func newSink(t *testing.T, cfg rabbitmq.Config, urls ...string) *rabbitmq.Sink {
	cfg.URLs = urls
	if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.DiscardHandler)
	}
	sink, err := rabbitmq.New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = sink.Close() })
	return sink
}

func messages(n int, topic string) []sinks.Message {
	batch := make([]sinks.Message, n)
	for i := range batch {
		batch[i] = sinks.Message{ID: uuid.NewString(), Topic: topic, Body: []byte("body"), CreatedAt: time.Now()}
	}
	return batch
}

func idsOf(batch []sinks.Message) (ids []string) {
	for _, m := range batch {
		ids = append(ids, m.ID)
	}
	return ids
}

func publish(sink sinks.Sink, batch []sinks.Message) []sinks.Result {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return sink.Publish(ctx, batch)
}

func requireAll(t *testing.T, want sinks.Outcome, reason string, results []sinks.Result) {
	t.Helper()
	require.NotEmpty(t, results)
	for i, r := range results {
		require.Equal(t, want.String(), r.Outcome.String(), "message %d: %v", i, r.Err)
		if want != sinks.Confirmed {
			require.ErrorContains(t, r.Err, reason)
		}
	}
}

func deliver(t *testing.T, sink sinks.Sink, batch []sinks.Message) {
	t.Helper()
	requireAll(t, sinks.Confirmed, "", publish(sink, batch))
}

// eventually runs done on the test's own goroutine, so that it may use require.
func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(10 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "waited in vain until "+what)
	}
}

// pastOutage publishes one message until the broker answers.
func pastOutage(t *testing.T, sink sinks.Sink, topic string) (results []sinks.Result) {
	t.Helper()
	eventually(t, "the broker answers", func() bool {
		results = publish(sink, messages(1, topic))
		return results[0].Outcome != sinks.Unknown
	})
	return results
}
