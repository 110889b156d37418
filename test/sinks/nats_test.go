//go:build faults

package sinks

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cloudevents/sdk-go/v2/binding/spec"
	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/natstest"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func startNATS(t *testing.T, confLines ...string) *testenv.NATS {
	server, err := testenv.StartNATS(t.Context(), confLines...)
	require.NoError(t, err)
	t.Cleanup(server.Close)
	return server
}

func rigOnNATS(t *testing.T, stream *natstest.Stream, url string) *rig.Rig {
	return rig.OnTopic(t, stream.Topic, stream.Drain, "RELAY_SINK=nats", "RELAY_NATS_URL="+url)
}

func relayCommand(r *rig.Rig, natsURL string, args ...string) (string, error) {
	cmd := exec.CommandContext(r.T.Context(), testenv.RelayBinary(r.T), args...)
	cmd.Env = append(os.Environ(), "RELAY_DATABASE_URL="+r.DatabaseURL, "RELAY_SINK=nats", "RELAY_NATS_URL="+natsURL)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func TestKilledRelaysLoseReorderAndRepeatNothingOnNATS(t *testing.T) {
	t.Parallel()
	server := testenv.SharedNATS(t)
	stream, link := natstest.NewStream(t, natstest.Connect(t, server.URL()), jetstream.StreamConfig{}), testenv.NewProxy(t, server.Addr())
	assert.Zero(t, rigOnNATS(t, stream, link.Addr()).SurviveKills(link).Duplicates)
}

func TestAFrozenAndKilledNATSServerCostsNothing(t *testing.T) {
	t.Parallel()
	server := startNATS(t, testenv.JetStream, "authorization { token: hunter2 }")
	url := "nats://hunter2@" + server.Addr()
	js := natstest.Connect(t, url)
	r := rigOnNATS(t, natstest.NewStream(t, js, jetstream.StreamConfig{}), url)
	relay := r.Start()
	r.Commit(rig.Spread(100, "k", 10)...)
	r.AwaitRows(0, `status <> 'sent'`)

	require.NoError(t, server.Freeze())
	r.Commit(rig.Spread(100, "k", 10)...)
	rig.Await(t, "a claim that waits for the frozen server", func() bool { return r.HoldsClaim(relay) })
	require.NoError(t, server.Kill())
	relay.AwaitUnready("NATS")
	require.Equal(t, 100, r.Count(`status <> 'sent'`))

	require.NoError(t, server.Start(t.Context()))
	rig.Await(t, "the reader's new connection", js.Conn().IsConnected)
	verdict := r.Audit(0)
	assert.Equal(t, 200, verdict.Arrived)
	assert.Zero(t, verdict.Duplicates)
	assert.Zero(t, r.Count(`attempts > 0`))
	assert.NotContains(t, relay.Log(), "hunter2")
}

func TestARefusedRowIsRetriedAndASentOneReplayedOnNATS(t *testing.T) {
	t.Parallel()
	url := testenv.SharedNATS(t).URL()
	js := natstest.Connect(t, url)
	r := rig.OnTopic(t, "invoices."+rand.Text(), nil, "RELAY_SINK=nats", "RELAY_NATS_URL="+url)
	id := r.Commit(rig.Row{Key: "k"})[0]
	r.Start("RELAY_MAX_ATTEMPTS=1")
	r.AwaitRows(1, `status = 'dead' AND last_error LIKE '%no stream takes the subject "invoices.%'`)
	out, err := relayCommand(r, url, "doctor")
	require.Error(t, err)
	assert.Contains(t, out, "Create a stream for it")

	stream := natstest.NewStream(t, js, jetstream.StreamConfig{Subjects: []string{r.Topic}})
	for _, command := range []string{"retry", "replay"} {
		out, err := relayCommand(r, url, command, id)
		require.NoError(t, err, out)
		r.AwaitRows(1, `status = 'sent'`)
		arrived, err := stream.Drain(t.Context())
		require.NoError(t, err)
		require.Len(t, arrived, 1, command)
		assert.Equal(t, id, arrived[0].ID)
	}
}

func TestNATSAsOneOfSeveralDestinationsWithCloudEvents(t *testing.T) {
	t.Parallel()
	server := startNATS(t, testenv.JetStream, "authorization { user: u, password: p }")
	stream := natstest.NewStream(t, natstest.Connect(t, "nats://u:p@"+server.Addr()), jetstream.StreamConfig{})
	r := rig.OnTopic(t, stream.Topic, stream.Drain, "RELAY_SINK=stdout", "RELAY_DESTINATIONS=default,events",
		"RELAY_TO_EVENTS_SINK=nats", "RELAY_TO_EVENTS_NATS_URL="+server.URL(), "RELAY_TO_EVENTS_NATS_USERNAME=u", "RELAY_TO_EVENTS_NATS_PASSWORD=p",
		"RELAY_TO_EVENTS_FORMAT=cloudevents", "RELAY_CLOUDEVENTS_SOURCE=/shop")
	r.Exec(`INSERT INTO outbox.messages (destination, topic, type, payload) SELECT unnest(ARRAY['default', 'events']), $1, 'order.paid', '{}'`, r.Topic)
	r.Start()
	r.AwaitRows(2, `status = 'sent'`)
	arrived, err := stream.Drain(t.Context())
	require.NoError(t, err)
	require.Len(t, arrived, 1)

	header, specs := stream.Raw[0].Header, spec.WithPrefix("ce-")
	version := specs.Version(header.Get(specs.PrefixedSpecVersionName()))
	require.NotNil(t, version)
	e := event.Event{Context: version.NewContext()}
	for name := range header {
		if attribute := version.Attribute(name); attribute != nil {
			require.NoError(t, attribute.Set(e.Context, header.Get(name)))
		}
	}
	require.NoError(t, e.Validate())
	id := rig.Value[string](r, `SELECT id::text FROM outbox.messages WHERE destination = 'events'`)
	assert.Equal(t, []string{id, id, "order.paid", "/shop"}, []string{header.Get("Nats-Msg-Id"), e.ID(), e.Type(), e.Source()})
}

// startCluster returns three servers, named and tagged by their indexes, once they have a leader.
func startCluster(t *testing.T) (servers []*testenv.NATS, js jetstream.JetStream) {
	var addrs, all []string
	for range 3 {
		port, err := testenv.FreePort()
		require.NoError(t, err)
		addrs = append(addrs, fmt.Sprint("127.0.0.1:", port))
	}
	for i, addr := range addrs {
		server := startNATS(t, testenv.JetStream, fmt.Sprintf(`server_name: "%d", server_tags: ["%[1]d"]`, i),
			fmt.Sprintf(`cluster { name: c, listen: %q, routes: ["nats://%s"] }`, addr, strings.Join(addrs, `", "nats://`)))
		servers, all = append(servers, server), append(all, server.URL())
	}

	js = natstest.Connect(t, strings.Join(all, ","))
	rig.Await(t, "a cluster that can place three replicas", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "probe", Replicas: 3})
		return err == nil
	})
	return servers, js
}

func TestANATSClusterThatLosesAServerChargesNoMessage(t *testing.T) {
	t.Parallel()
	servers, js := startCluster(t)
	replicated := natstest.NewStream(t, js, jetstream.StreamConfig{Replicas: 3})
	leader := replicated.CachedInfo().Cluster.Leader
	lone := natstest.NewStream(t, js, jetstream.StreamConfig{Placement: &jetstream.Placement{Tags: []string{leader}}})
	victim := servers[slices.Index([]string{"0", "1", "2"}, leader)]
	urls := strings.Join([]string{victim.URL(), servers[0].URL(), servers[1].URL(), servers[2].URL()}, ",")
	r := rigOnNATS(t, replicated, urls)
	r.Start("RELAY_RETRY_MIN=100ms", "RELAY_RETRY_MAX=500ms")
	r.Commit(rig.Spread(100, "k", 10)...)
	r.AwaitRows(0, `status <> 'sent'`)

	// Replicas note an id apart from storing its message, and must not drop the retry.
	full := natstest.NewStream(t, js, jetstream.StreamConfig{Replicas: 3, MaxMsgs: 1, Discard: jetstream.DiscardNew})
	r.Exec(`INSERT INTO outbox.messages (topic, payload) VALUES ($1, 'x'), ($1, 'y')`, full.Topic)
	r.AwaitRows(1, `status = 'retrying' AND last_error LIKE '%maximum messages exceeded%'`)
	require.NoError(t, full.Purge(t.Context(), jetstream.WithPurgeSequence(2)))
	r.AwaitRows(0, `status <> 'sent'`)
	rig.Await(t, "the retry in the stream", func() bool { _, err := full.GetMsg(t.Context(), 2); return err == nil })
	r.Exec(`DELETE FROM outbox.messages WHERE topic = $1`, full.Topic)

	r.Commit(rig.Spread(500, "k", 10)...)
	require.NoError(t, victim.Kill())
	r.Commit(rig.Spread(100, "k", 10)...)
	r.Exec(`INSERT INTO outbox.messages (topic, payload) VALUES ($1, 'x')`, lone.Topic)
	r.AwaitRows(700, `status = 'sent'`)
	r.AwaitRows(1, `status = 'retrying' AND last_error LIKE '%stream `+lone.Name+` does not acknowledge%'`)
	assert.Zero(t, r.Count(`attempts > 0`))

	r.Exec(`DELETE FROM outbox.messages WHERE topic = $1`, lone.Topic)
	verdict := r.Audit(0)
	assert.Equal(t, 700, verdict.Arrived)
	assert.Zero(t, verdict.Duplicates)
}
