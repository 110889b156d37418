package rabbitmq

import (
	"cmp"
	"sync"
	"time"
)

const (
	// maxRemembered bounds each of the history's maps.
	maxRemembered = 4096
	// assumedSafeSize is far below any RabbitMQ's default limit on a body.
	assumedSafeSize = 1 << 20
	// stallRest is how long a route that did not confirm is left alone.
	stallRest = 10 * time.Second
)

// history is what earlier answers say about which messages may share a
// channel. It never refuses a message: the broker's settings can change, so
// each call asks again.
type history struct {
	mu       sync.Mutex
	proven   map[string]bool     // exchanges that took a message
	suspects map[route]time.Time // routes that failed, and until when they rest
	fatal    map[route]bool      // routes whose last message broke the connection
	safeSize int
}

// risk reports whether a message is risky, and so needs a channel of its own, and
// whether its route is resting and takes nothing for now. Risky messages with the
// same doubt need only one of them sent to settle it. The caller holds h.mu.
func (h *history) risk(r route, size int, now time.Time) (doubt route, risky, resting bool) {
	if until, ok := h.suspects[r]; ok {
		return r, true, now.Before(until)
	}
	if !h.proven[r.exchange] {
		return route{exchange: r.exchange}, true, false
	}
	return r, size > cmp.Or(h.safeSize, assumedSafeSize), false
}

// passed records that a message left its channel open.
func (h *history) passed(r route, size int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	remember(&h.proven, r.exchange, true)
	delete(h.suspects, r)
	delete(h.fatal, r)
	h.safeSize = max(cmp.Or(h.safeSize, assumedSafeSize), size)
}

func (h *history) setExchange(name string, proven bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	remember(&h.proven, name, proven)
}

func (h *history) suspect(r route, rest time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	remember(&h.suspects, r, time.Now().Add(rest))
}

func (h *history) setFatal(r route) {
	h.mu.Lock()
	defer h.mu.Unlock()
	remember(&h.fatal, r, true)
}

func (h *history) isFatal(r route) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.fatal[r]
}

func (h *history) setSafeSize(size int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.safeSize = size
}

// remember starts afresh when the map is full. Forgetting costs a little
// speed or a few duplicates, never a wrong outcome.
func remember[K comparable, V any](m *map[K]V, key K, value V) {
	if *m == nil || len(*m) >= maxRemembered {
		*m = map[K]V{}
	}
	(*m)[key] = value
}
