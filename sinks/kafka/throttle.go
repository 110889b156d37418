package kafka

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const throttleWarningInterval = time.Minute

// throttles holds the pauses that brokers have asked for. A quota covers all of
// the sink's connections to a broker, and the client would pause only one.
type throttles struct {
	log *slog.Logger

	mu       sync.Mutex
	until    map[int32]time.Time // by broker
	warnedAt time.Time
}

var _ kgo.HookBrokerThrottle = (*throttles)(nil)

func (t *throttles) OnBrokerThrottle(broker kgo.BrokerMetadata, pause time.Duration, stillToCome bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if end := time.Now().Add(pause); stillToCome && end.After(t.until[broker.NodeID]) {
		t.until[broker.NodeID] = end
	}
	if time.Since(t.warnedAt) >= throttleWarningInterval {
		t.warnedAt = time.Now()
		t.log.Warn("Kafka throttles the relay; raise its quota if messages fall behind", "broker", broker.NodeID, "pause", pause)
	}
}

// await returns nil when the broker's pause is over, or an error at the limit.
func (t *throttles) await(ctx context.Context, broker int32, limit time.Time) error {
	t.mu.Lock()
	left := time.Until(t.until[broker])
	t.mu.Unlock()
	if left <= 0 {
		return nil
	}
	allowed := time.Until(limit)
	if err := wait.For(ctx, min(left, allowed)); err != nil || left <= allowed {
		return err
	}
	return fmt.Errorf("broker %d throttles the relay, which is over its quota", broker)
}
