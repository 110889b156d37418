package e2e

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"testing"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/audit"
)

func TestABacklogOfLargeRowsFitsInLittleMemory(t *testing.T) {
	onEachBroker(t, func(t *testing.T, r *rig) {
		// Kafka stores these bodies compressed. RabbitMQ would write gigabytes, so it
		// gets just more than the limit.
		n := map[string]int{kafka: 2000, rabbitMQ: 300}[r.kind]
		r.commitMebibytes(n)
		r.commit(row{key: "k0", binary: make([]byte, 6*mib)}, row{key: "k0"}) // a batch holds 4 MiB
		relay := r.start("RELAY_KAFKA_MAX_MESSAGE_BYTES=8MiB")
		assert.Equal(t, n+2, r.audit(0).Arrived)

		if runtime.GOOS != "linux" {
			t.Log("peak memory is checked only on Linux")
			return
		}
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", relay.Pid()))
		require.NoError(t, err)
		peak := regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status)
		require.NotNil(t, peak)
		peakKiB, err := strconv.Atoi(string(peak[1]))
		require.NoError(t, err)
		t.Logf("peak memory: %d MiB", peakKiB/kib)
		assert.Less(t, peakKiB*kib, 256*mib)
	})
}

// commitMebibytes has Postgres build the bodies, each a shared filler and the row's id.
func (r *rig) commitMebibytes(n int) {
	ctx, w := r.t.Context(), r.begin()
	body := bytes.Repeat([]byte("0123456789abcdef"), mib/16)
	filler := body[:mib-len(uuid.NewString())]
	var ids, keys []string
	for i := range n {
		ids, keys = append(ids, uuid.NewString()), append(keys, fmt.Sprint("k", i%100))
		copy(body[len(filler):], ids[i])
		w.log.Add(ids[i], keys[i], body)
	}
	_, err := w.Exec(ctx, `SELECT set_config(name, 'lz4', true) FROM pg_settings
		WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)`)
	require.NoError(r.t, err)
	_, err = w.Exec(ctx, `INSERT INTO outbox.messages (id, topic, key, payload_binary)
		SELECT id::uuid, $1, key, $2::bytea || convert_to(id, 'UTF8') FROM unnest($3::text[], $4::text[]) u (id, key)`,
		r.topic, filler, ids, keys)
	require.NoError(r.t, err)
	require.NoError(r.t, w.end(ctx, audit.Committed))
}
