package daemon

import (
	"context"
	"sync"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// namespaces warns of outboxes that derive the same ids. All of a daemon's share its destinations.
type namespaces struct {
	mu sync.Mutex
	of map[*tenant]string
}

func (n *namespaces) read(ctx context.Context, t *tenant, db *outboxdb.DB) error {
	namespace, err := db.Namespace(ctx)
	n.mu.Lock()
	defer n.mu.Unlock()
	if before, known := n.of[t]; err != nil || (known && before == namespace) {
		return err
	}
	for other, taken := range n.of {
		if taken == namespace && other != t && other.ctx.Err() == nil {
			t.log.Warn("two outboxes have the same id namespace, so an inbox that they share takes equal dedup keys for one message; "+
				"run `relay migrate --id-namespace NAME` on one of them", "other", other.name, "namespace", namespace)
			break
		}
	}
	n.of[t] = namespace
	return nil
}

func (n *namespaces) remove(t *tenant) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.of, t)
}
