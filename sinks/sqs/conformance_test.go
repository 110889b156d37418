//go:build faults

package sqs

import (
	"testing"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/sqstest"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

var kinds = map[string]string{"standard": "", "FIFO": ".fifo"}

// moto is too slow for this to run with the quick tests.
func TestConformance(t *testing.T) {
	for kind, suffix := range kinds {
		t.Run(kind, func(t *testing.T) {
			sinktest.Run(t, sinktest.Harness{
				Slow: true, Tombstones: true, Refuses: true, NoRoute: true, Networked: true,
				New: func(t *testing.T) sinktest.Fixture {
					q, link := sqstest.NewQueue(t, suffix), testenv.NewProxy(t, testenv.SharedMoto(t).Addr())
					return sinktest.Fixture{Sink: open(t, "http://"+link.Addr(), ""), Topic: q.Name, RefusedTopic: "absent", Receive: q.Drain, Link: link}
				},
				Invalid: map[string]func(*sinks.Message){
					"oversize in base64": func(m *sinks.Message) { m.Body = make([]byte, 800_000) },
				},
			})
		})
	}
}
