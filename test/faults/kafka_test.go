//go:build faults

package faults

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/test/internal/broker"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestAMissingTopicSparesAGoodOneAndResumesEachTimeItIsCreated(t *testing.T) {
	t.Parallel()
	r := rig.New(t, rig.Kafka)
	admin, name := kadm.NewClient(kafkaClient(t, rig.SharedKafka(t).Brokers())), r.Topic+".later"
	r.Start(endlessAttempts...)
	rows := rig.Spread(100, "waits", 10)
	for i := range rows {
		rows[i].Topic = name
	}
	for round := 1; round <= 3; round++ {
		r.Commit(rows...)
		r.AwaitRows(10, `status = 'retrying' AND attempts > 0 AND last_error LIKE '%UNKNOWN_TOPIC%'`)
		r.Commit(rig.Spread(200, "k", 50)...)
		r.AwaitRows(200*round, `status = 'sent' AND attempts + pushbacks = 0 AND key LIKE 'k%'`)

		require.NoError(t, r.Broker.AddTopic(t.Context(), name))
		r.Audit(0)
		_, err := admin.DeleteTopic(t.Context(), name)
		require.NoError(t, err)
		rig.SharedKafka(t).CreateTopic(t, 1, nil) // the broker applies changes in order, so the other is now gone
	}
}

func TestOldRowsOutlastAShortTopicRetention(t *testing.T) {
	t.Parallel()
	node := rig.SharedKafka(t)
	anHour := map[string]string{"retention.ms": "3600000"}
	r := on(t, broker.NewKafka(node, anHour))
	r.Commit(rig.Spread(200, "k", 50)...)
	r.Exec(`UPDATE outbox.messages SET created_at = now() - interval '2 days'`)
	r.Start()
	r.AwaitRows(200, `status = 'sent'`)

	// A record that is stamped as old shows that retention has run. The second
	// shows that the first run was through with every topic.
	client, control := kafkaClient(t, node.Brokers()), node.CreateTopic(t, 1, anHour)
	for n := range int64(2) {
		old := &kgo.Record{Topic: control, Timestamp: time.Now().Add(-48 * time.Hour)}
		require.NoError(t, client.ProduceSync(t.Context(), old).FirstErr())
		rig.Await(t, "retention to remove the old record", func() bool {
			starts, err := kadm.NewClient(client).ListStartOffsets(t.Context(), control)
			require.NoError(t, err)
			return starts[control][0].Offset > n
		})
	}
	assert.Equal(t, 200, r.Audit(0).Arrived)
}
