//go:build faults

package sinks

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/sqstest"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestKilledRelaysLoseAndReorderNothingOnSQS(t *testing.T) {
	for kind, suffix := range map[string]string{"standard": "", "FIFO": ".fifo"} {
		t.Run(kind, func(t *testing.T) {
			q, link := sqstest.NewQueue(t, suffix), testenv.NewProxy(t, testenv.SharedMoto(t).Addr())
			r := rig.OnTopic(t, q.Name, q.Drain, "RELAY_SINK=sqs", "RELAY_SQS_REGION=us-east-1", "RELAY_SQS_ENDPOINT=http://"+link.Addr(),
				"RELAY_SQS_ACCESS_KEY_ID=dummy", "RELAY_SQS_SECRET_ACCESS_KEY=dummy", "AWS_EC2_METADATA_DISABLED=true")
			// Unlike SQS, moto forgets a deduplication id once its message is deleted.
			assert.Positive(t, r.SurviveKills(link).Duplicates)
			if kind == "FIFO" {
				for _, raw := range q.Raw {
					assert.Equal(t, *raw.MessageAttributes["id"].StringValue, raw.Attributes["MessageDeduplicationId"])
				}
			}
		})
	}
}
