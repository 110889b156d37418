package engine_test

import (
	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/metrics"
)

// The metrics import the engine, so its own tests reach them by way of this package.
func init() { engine.Collector = metrics.New }
