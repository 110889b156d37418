package rabbitmq_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/rabbitmq"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

func TestInspectFindsWhatIsMissingAndCreatesNothing(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	sink := newSink(t, rabbitmq.Config{AllowUnrouted: []string{"audit.#"}}, v.url)
	const login = `^ok login: RabbitMQ \d`

	sinktest.Finds(t, sink, []sinks.Route{{Topic: "audit.login"}}, login, `^warning exchange: exchange "outbox" does not exist yet`)
	sinktest.Finds(t, sink, []sinks.Route{{Topic: "orders"}}, login, `^failure exchange: exchange "outbox" does not exist yet`)
	_, err := broker.API(t.Context(), http.MethodGet, "exchanges/"+v.name+"/outbox", "")
	require.ErrorContains(t, err, "404")
	sinktest.Finds(t, newSink(t, rabbitmq.Config{Exchange: "shop"}, v.url), nil, login, `^failure exchange: exchange "shop" does not exist`)

	v.queue("orders", nil)
	_, err = v.QueueDeclare("private", false, false, true, false, nil)
	require.NoError(t, err)
	sinktest.Finds(t, sink, []sinks.Route{
		{Topic: "orders"}, {Topic: "orders", Exchange: "billing"}, {Topic: strings.Repeat("x", 256)},
		{Topic: "ordres", Exchange: "amq.default"}, {Topic: "orders", Exchange: "amq.default"},
		{Topic: "private", Exchange: "amq.default"}, {Topic: "audit.login", Exchange: "amq.default"},
	}, login,
		`^failure exchange: a topic has 256 bytes`,
		`^failure queue: .* no queue for the topic "ordres"`, `^ok queue: queue "orders"`, `^ok queue: queue "private"`,
		`^failure exchange: exchange "billing" does not exist`, `^ok exchange: exchange "outbox" exists`)
	require.Empty(t, v.drain("orders"))

	writer := newSink(t, rabbitmq.Config{}, v.user("inspector", "secret", "^outbox$"))
	sinktest.Finds(t, writer, []sinks.Route{{Topic: "orders"}}, login, `^ok exchange`)
}

func TestInspectTellsLoginFailuresApart(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("orders", nil)
	down := testenv.NewProxy(t, broker.Addr())
	down.Refuse(true)
	finds := func(urls []string, want ...string) {
		t.Helper()
		sinktest.Finds(t, newSink(t, rabbitmq.Config{}, urls...), nil, want...)
	}

	wrong := strings.Replace(v.user("forgetful", "hunter2", ".*"), "hunter2", "hunter3", 1)
	finds([]string{wrong}, `^failure login: .*Correct the user and password`)
	require.NotContains(t, newSink(t, rabbitmq.Config{}, wrong).Inspect(t.Context(), nil)[0].Detail, "hunter")
	finds([]string{v.url + "-misspelt"}, `^failure login: .*Correct the virtual host`)
	finds([]string{v.via(down.Addr())}, `^failure login: .*`+down.Addr())
	finds([]string{v.via(down.Addr()), v.url}, `^warning login: .*Start the broker`, `^ok login`, `^ok exchange`)
}
