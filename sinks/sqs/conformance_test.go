//go:build faults

package sqs

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/internal/e2e/rig"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

var kinds = map[string]string{"standard": "", "FIFO": ".fifo"}

// moto is too slow for this to run with the quick tests.
func TestConformance(t *testing.T) {
	for kind, suffix := range kinds {
		t.Run(kind, func(t *testing.T) {
			sinktest.Run(t, sinktest.Harness{
				Slow: true, Tombstones: true, Refuses: true, Networked: true,
				New: func(t *testing.T) sinktest.Fixture {
					q, link := newQueue(t, suffix), testenv.NewProxy(t, testenv.SharedMoto(t).Addr())
					return sinktest.Fixture{Sink: open(t, "http://"+link.Addr(), ""), Topic: q.name, RefusedTopic: "absent", Receive: q.drain, Link: link}
				},
				Invalid: map[string]func(*sinks.Message){
					"oversize in base64": func(m *sinks.Message) { m.Body = make([]byte, 800_000) },
				},
			})
		})
	}
}

func TestKilledRelaysLoseAndReorderNothing(t *testing.T) {
	for kind, suffix := range kinds {
		t.Run(kind, func(t *testing.T) {
			q, link := newQueue(t, suffix), testenv.NewProxy(t, testenv.SharedMoto(t).Addr())
			r := rig.OnTopic(t, q.name, q.drain, "RELAY_SINK=sqs", "RELAY_SQS_REGION=us-east-1", "RELAY_SQS_ENDPOINT=http://"+link.Addr(),
				"RELAY_SQS_ACCESS_KEY_ID=dummy", "RELAY_SQS_SECRET_ACCESS_KEY=dummy", "AWS_EC2_METADATA_DISABLED=true")
			// Unlike SQS, moto forgets a deduplication id once its message is deleted.
			assert.Positive(t, r.SurviveKills(link).Duplicates)
			if kind == "FIFO" {
				for _, raw := range q.raw {
					assert.Equal(t, *raw.MessageAttributes["id"].StringValue, raw.Attributes["MessageDeduplicationId"])
				}
			}
		})
	}
}
