//go:build faults

package faults

import (
	"bytes"
	"context"
	"errors"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/audit"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

// A pooler's clients all have its one role.
const pooledRole = "postgres"

func TestEverythingWorksThroughATransactionPooler(t *testing.T) {
	t.Parallel()
	for name, mode := range map[string]string{"prepared statements": "cache_statement", "no prepared statements": "simple_protocol"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			postgres := testenv.SharedPostgres(t)
			pooler, direct := testenv.NewPgBouncer(t, postgres), postgres.NewDatabase(t)
			setting := "RELAY_DATABASE_URL=" + pooler.Through(direct) + "&default_query_exec_mode=" + mode
			r := rig.On(t, direct, rig.SharedBroker(t, rig.RabbitMQ))
			migrateAtOnce(r, setting)

			settings := with(endlessAttempts, setting, "RELAY_CLAIM_TIMEOUT=5s", "RELAY_POLL_INTERVAL=100ms", "RELAY_BATCH_SIZE=100")
			first := r.Start(settings...)
			first.Role = pooledRole
			first.AwaitLog("polling only")
			r.SuspendMidBatch(first)
			others := []*rig.Relay{r.Start(settings...), r.Start(settings...)}
			r.Audit(0)
			require.NoError(t, first.Thaw())

			// Retries, holding and scheduling each have statements of their own.
			later := r.Topic + ".later"
			slow, undone := r.Begin(), r.Begin()
			r.Insert(slow, rig.Spread(40, "slow", 40)...)
			r.Insert(undone, rig.Spread(40, "undone", 40)...)
			r.Commit(rig.Row{Topic: later, Key: "waits"}, rig.Row{Key: "waits"}, rig.Row{DeliverAt: time.Now()})
			r.Commit(rig.Spread(2000, "k", 50)...)
			r.AwaitRows(1, `status = 'held'`)
			require.NoError(t, errors.Join(r.Broker.AddTopic(t.Context(), later),
				slow.End(t.Context(), audit.Committed), undone.End(t.Context(), audit.RolledBack)))
			flow(r)

			for _, relay := range others {
				relay.AwaitLog("polling only")
				assert.Equal(t, 1, strings.Count(relay.Log(), "polling only"))
				assert.Zero(t, relay.Metric("outbox_relay_listening"))
				assert.NotContains(t, relay.Log(), "prepared statement")
			}
			assert.False(t, rig.Value[bool](r, doorbellHeldSQL), "a lock was left on a pooled backend")
		})
	}
}

// migrateAtOnce runs three commands beside a long transaction that has written.
func migrateAtOnce(r *rig.Rig, setting string) {
	t, binary := r.T, testenv.RelayBinary(r.T)
	ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
	defer cancel()
	long := r.Begin()
	_, err := long.Exec(ctx, `CREATE TABLE orders AS SELECT 1`)
	require.NoError(t, err)

	var outputs [3]bytes.Buffer
	var commands errgroup.Group
	for i := range outputs {
		cmd := exec.CommandContext(ctx, binary, "migrate")
		cmd.Env, cmd.Stdout, cmd.Stderr = []string{setting}, &outputs[i], &outputs[i]
		commands.Go(cmd.Run)
	}
	err = commands.Wait()
	all := outputs[0].String() + outputs[1].String() + outputs[2].String()
	require.NoError(t, err, all)
	assert.Equal(t, rig.Value[int](r, `SELECT count(*) FROM outbox.schema_migrations`), strings.Count(all, "Applied"), all)
	require.NoError(t, long.Commit(ctx))
}

func TestADirectListenerWakesARelayBehindAPooler(t *testing.T) {
	t.Parallel()
	r := rig.New(t, rig.Kafka)
	pooler := testenv.NewPgBouncer(t, testenv.SharedPostgres(t))
	r.StartVia(pooler.Addr(), "RELAY_LISTEN_DATABASE_URL="+r.DatabaseURL, "RELAY_POLL_INTERVAL=1h")
	// The writer goes through the pooler too.
	r.UseDatabase(pooler.Through(r.DatabaseURL) + "&default_query_exec_mode=cache_describe")
	for n := range 3 {
		awaitTrue(r, "the relay to sleep", doorbellHeldSQL)
		r.Commit(rig.Row{Key: "k"})
		assert.Equal(t, n+1, r.Audit(0).Arrived)
	}
}
