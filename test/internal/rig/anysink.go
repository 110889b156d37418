package rig

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/test/internal/audit"
	"github.com/outboxrelay/outbox-relay/test/internal/broker"
)

// Drain returns, in order, every message that the broker took before the call
// and that no earlier call returned.
type Drain func(context.Context) ([]sinks.Message, error)

// OnTopic makes a rig for a sink's own tests, which bring the topic and its
// reader, so that other tests need not compile that broker's client.
func OnTopic(t *testing.T, topic string, drain Drain, env ...string) *Rig {
	t.Helper()
	r := On(t, testenv.SharedPostgres(t).NewOutbox(t), oneTopic{drain, env})
	r.Topic = topic
	return r
}

type oneTopic struct {
	drain Drain
	env   []string
}

func (o oneTopic) Env() []string                        { return o.env }
func (oneTopic) AddTopic(context.Context, string) error { return nil }
func (oneTopic) Close()                                 {}

func (o oneTopic) Read(ctx context.Context, each func(broker.Message)) error {
	arrived, err := o.drain(ctx)
	for _, m := range arrived {
		message := broker.Message{ID: m.ID, Topic: m.Topic, Body: m.Body, Raw: m}
		if m.HasKey {
			message.Key = &m.Key
		}
		each(message)
	}
	return err
}

// KillWithSessions kills a relay whose mark may be waiting for a lock. Its
// session would find out only after the wait, and finish the mark first.
func (r *Rig) KillWithSessions(relay *Relay) {
	r.T.Helper()
	require.NoError(r.T, relay.Kill())
	r.Exec(`SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE usename = $1`, relay.Role)
}

// SurviveKills kills one relay after another while each holds a claim and has
// published what it has not marked, and then audits. link is the relays' way
// to the broker.
func (r *Rig) SurviveKills(link *testenv.Proxy) audit.Verdict {
	r.T.Helper()
	const kills, rows, keys = 3, 60, 10
	for range kills {
		relay := r.Start("RELAY_CLAIM_TIMEOUT=10m")
		r.Commit(Spread(keys, "k", keys)...)
		r.AwaitRows(0, `status <> 'sent'`)
		r.Messages()

		// The relay's mark waits for a lock on its rows, taken while its publish is held back.
		link.Freeze()
		before := len(r.Arrivals)
		r.Commit(Spread(rows, "k", keys)...)
		undone := r.Begin()
		r.Insert(undone, Spread(keys, "k", keys)...)
		require.NoError(r.T, undone.End(r.T.Context(), audit.RolledBack))
		lock := r.Begin()
		_, err := lock.Exec(r.T.Context(), `SELECT FROM outbox.messages WHERE status <> 'sent' FOR UPDATE`)
		require.NoError(r.T, err)
		link.Thaw()
		Await(r.T, "a publish", func() bool { r.Messages(); return len(r.Arrivals) > before })

		r.KillWithSessions(relay)
		require.NoError(r.T, lock.Rollback(r.T.Context()))
		require.Equal(r.T, rows, r.Count(`status <> 'sent'`), "the kill must come between a publish and its mark")
	}
	r.Start()
	verdict := r.Audit(0)
	require.Zero(r.T, r.Count(`attempts > 0`))
	r.T.Logf("%d kills: %s", kills, verdict)
	return verdict
}
