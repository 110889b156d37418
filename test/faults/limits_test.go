//go:build faults

package faults

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

const memoryCap = 256 * rig.MiB

// The sizes of columns are tested at their edges in the package migrations.

func TestSettingsPastTheirLimitsAreRefusedUnderAMemoryCap(t *testing.T) {
	t.Parallel()
	huge := filepath.Join(t.TempDir(), "huge")
	require.NoError(t, errors.Join(os.WriteFile(huge, nil, 0o600), os.Truncate(huge, 16*memoryCap)))
	r := rig.New(t, rig.Kafka)
	r.MemoryCap = memoryCap
	r.Commit(rig.Row{})
	start := r.Start
	// The reason must be about the first setting.
	refuses := func(reason string, settings ...string) {
		name, _, _ := strings.Cut(settings[0], "=")
		ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
		defer cancel()
		relay := start(settings...)
		require.ErrorContains(t, relay.Wait(ctx), "exit status 1", settings[0])
		assert.Regexp(t, name+".*"+regexp.QuoteMeta(reason), relay.Log())
	}

	// The docs are where the limits are stated, each with a table of the sink that it needs.
	stated := regexp.MustCompile("(?m)^### With (RELAY_SINK=\\w+)|^### .*|^\\| `(RELAY_\\w+)` \\|[^|]*\\| a [a-z ]+ (from \\w+ to|of up to) (\\d+)(\\w*)")
	sink, tried := "RELAY_SINK=kafka", 0
	for _, m := range stated.FindAllStringSubmatch(contents(t, "../../docs/reference.md"), -1) {
		name, form, most, unit := m[2], m[3], m[4], m[5]
		if name == "" {
			start, sink = r.Start, cmp.Or(m[1], "RELAY_SINK=kafka")
			if strings.Contains(m[0], "relay receive") {
				start, sink = r.StartReceiver, "RELAY_SOURCE=kafka"
			}
			continue
		}
		n, err := strconv.Atoi(most)
		require.NoError(t, err)
		past := fmt.Sprint(n+1, unit)
		if form == "of up to" {
			past = strings.Repeat("x", n+1)
		}
		refuses(form+" "+most+unit, name+"="+past, sink)
		tried++
	}
	assert.GreaterOrEqual(t, tried, 13, "the table's form has changed")

	start = r.Start
	refuses("1MiB", "RELAY_DATABASE_URL_FILE="+huge, "RELAY_DATABASE_URL=")
	refuses("1MiB", "RELAY_KAFKA_SASL_PASSWORD_FILE="+huge)
	refuses("1MiB", "RELAY_KAFKA_TLS_CA_FILE="+huge)
	refuses("1MiB", "RELAY_RABBITMQ_TLS_CERT_FILE="+huge, "RELAY_RABBITMQ_TLS_KEY_FILE="+huge, "RELAY_SINK=rabbitmq")
	assert.Empty(t, r.Messages())
}

// Each row is as large as the table allows, and so past a limit of the broker.
func TestTheLargestRowsAreRefusedUnderAMemoryCap(t *testing.T) {
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		r.MemoryCap = 2 * memoryCap
		long, body := strings.Repeat("n", 1024), make([]byte, 64*rig.MiB)
		rows := []rig.Row{
			{Topic: long},
			{Headers: map[string]any{"h": strings.Repeat("x", rig.MiB-len(`{"h": ""}`))}},
			{Binary: body}, {Binary: body}, {Binary: body}, {Binary: body},
		}
		if r.Kind == rig.RabbitMQ {
			rows = append(rows, rig.Row{Exchange: long}, rig.Row{Type: long}, rig.Row{ContentType: long})
		}
		for i, row := range rows {
			row.Key = fmt.Sprint("bad", i)
			r.Commit(row)
		}
		r.Commit(rig.Spread(200, "k", 50)...)
		relay := r.Start()
		rig.Await(t, "the rows to be dead", func() bool {
			relay.RequireRunning()
			return r.Count(`status = 'dead' AND attempts = 1 AND last_error <> ''`) == len(rows)
		})
		r.Audit(len(rows))
		t.Logf("peak memory: %d MiB", relay.PeakMemory()/rig.MiB)
	})
}

func TestMemoryStaysFlatAtTenTimesTheBacklog(t *testing.T) {
	t.Parallel()
	// Each backlog has only distinct keys, and the smaller already fills every worker's batch.
	for name, c := range map[string]struct {
		kind       string
		rows, size int
		refused    bool
	}{
		"kafka":                        {rig.Kafka, 12_000, 1000, false},
		"rabbitmq":                     {rig.RabbitMQ, 3000, 4000, false},
		"kafka, each topic missing":    {rig.Kafka, 4000, 0, true},
		"rabbitmq, each topic unbound": {rig.RabbitMQ, 1000, 0, true},
	} {
		t.Run(name, func(t *testing.T) {
			peak := func(n int) int {
				r := rig.New(t, c.kind)
				r.MemoryCap = memoryCap
				rows, body, parked := rig.Spread(n, "k", n), strings.Repeat("x", c.size), 0
				for i := range rows {
					if rows[i].Text = &body; c.refused && i > 0 {
						rows[i].Topic = fmt.Sprintf("missing.%0240d", i)
						parked++
					}
				}
				r.Commit(rows...)
				relay := r.Start("RELAY_BATCH_SIZE=200", "RELAY_MAX_ATTEMPTS=1")
				rig.Await(t, "the backlog to drain", func() bool { return relay.Metric("outbox_relay_publishes_total") >= float64(n) })
				r.Audit(parked)
				defer stop(relay)
				return relay.PeakMemory()
			}
			small, large := peak(c.rows), peak(10*c.rows)
			t.Logf("peak memory: %d MiB, and %d MiB at ten times the backlog", small/rig.MiB, large/rig.MiB)
			assert.Less(t, float64(large)/float64(small), 1.5)
		})
	}
}
