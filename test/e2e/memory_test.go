package e2e

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/test/internal/audit"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestABacklogOfLargeRowsFitsInLittleMemory(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		// Kafka stores these bodies compressed. RabbitMQ would write gigabytes, so it
		// gets just more than the limit.
		n := map[string]int{rig.Kafka: 2000, rig.RabbitMQ: 300}[r.Kind]
		commitMebibytes(r, n)
		r.Commit(rig.Row{Key: "k0", Binary: make([]byte, 6*rig.MiB)}, rig.Row{Key: "k0"}) // a batch holds 4 MiB
		relay := r.Start("RELAY_KAFKA_MAX_MESSAGE_BYTES=8MiB")
		assert.Equal(t, n+2, r.Audit(0).Arrived)

		peak := relay.PeakMemory()
		t.Logf("peak memory: %d MiB", peak/rig.MiB)
		assert.Less(t, peak, 256*rig.MiB)
	})
}

// commitMebibytes has Postgres build the bodies, each a shared filler and the row's id.
func commitMebibytes(r *rig.Rig, n int) {
	ctx, w := r.T.Context(), r.Begin()
	body := bytes.Repeat([]byte("0123456789abcdef"), rig.MiB/16)
	filler := body[:rig.MiB-len(uuid.NewString())]
	var ids, keys []string
	for i := range n {
		ids, keys = append(ids, uuid.NewString()), append(keys, fmt.Sprint("k", i%100))
		copy(body[len(filler):], ids[i])
		w.Log.Add(ids[i], keys[i], body)
	}
	_, err := w.Exec(ctx, `SELECT set_config(name, 'lz4', true) FROM pg_settings
		WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)`)
	require.NoError(r.T, err)
	_, err = w.Exec(ctx, `INSERT INTO outbox.messages (id, topic, key, payload_binary)
		SELECT id::uuid, $1, key, $2::bytea || convert_to(id, 'UTF8') FROM unnest($3::text[], $4::text[]) u (id, key)`,
		r.Topic, filler, ids, keys)
	require.NoError(r.T, err)
	require.NoError(r.T, w.End(ctx, audit.Committed))
}
