package dashboard

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	// mostBoards bounds the places that have charts. An hour of one takes about half a megabyte.
	mostBoards = 32
	// boardRest is how long a place keeps them with neither a viewer nor work.
	boardRest = 15 * time.Minute
)

// board is the pages of a place that has a viewer or work.
type board struct {
	*Dashboard
	viewed, worked time.Time
	batches        float64 // only Record uses it
}

// activity is what the last survey saw of a place that has had work.
type activity struct {
	sent    float64
	pending int64
	earlier [time.Minute / backlogInterval]int64 // what was pending at the surveys before, oldest first
	oldest  time.Duration
	moved   time.Time // when a message last left, as far as the surveys can tell
}

// open returns a place's pages. A viewer may take the room of the board that has gone longest without one.
func (m *Many) open(p place) *Dashboard {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.boards[p.engine] == nil {
		if len(m.boards) >= mostBoards {
			delete(m.boards, slices.MinFunc(slices.Collect(maps.Keys(m.boards)), func(a, b Engine) int {
				return m.boards[a].viewed.Compare(m.boards[b].viewed)
			}))
		}
		m.boards[p.engine] = m.newBoard(p)
	}
	m.boards[p.engine].viewed = time.Now()
	return m.boards[p.engine].Dashboard
}

func (m *Many) newBoard(p place) *board {
	config := m.site.config
	config.Destination, config.Sink, config.Retains = p.destination.Name, p.destination.Sink, p.destination.Retains
	config.Engine, config.Admin = p.engine, admin.New(p.outbox.DB)
	if m.daemon.Several {
		config.Admin.Outbox = p.outbox.Name
	}
	config.Log = config.Log.With("outbox", p.outbox.Name, "destination", p.destination.Name)
	return &board{Dashboard: &Dashboard{config: config, acting: m.site.acting, readLimit: m.site.readLimit}}
}

// Record keeps the charts' history of all places, in one goroutine, until the context ends.
func (m *Many) Record(ctx context.Context) {
	for tick := 0; ctx.Err() == nil; tick++ {
		surveying := tick%int(backlogInterval/sampleInterval) == 0
		if surveying {
			m.survey(time.Now())
		}
		m.mu.Lock()
		boards := slices.Collect(maps.Values(m.boards))
		m.mu.Unlock()
		for _, b := range boards {
			b.history.counters.add(b.readCounters())
			if surveying {
				b.batches = b.recordBacklog(b.batches)
			}
		}
		_ = wait.For(ctx, sampleInterval)
	}
}

// survey notes which places move, gives those with work a board while there is
// room, and takes it from those that rest.
func (m *Many) survey(now time.Time) {
	places := m.places()
	m.mu.Lock()
	defer m.mu.Unlock()
	seen := map[Engine]activity{}
	var wanting []place
	for _, p := range places {
		if p.engine == nil {
			continue
		}
		before := m.activity[p.engine]
		after := before.next(p.engine, now)
		if after.sent > 0 || after.pending > 0 {
			seen[p.engine] = after
		}
		if after.sent == before.sent && after.pending == 0 && !m.sole() {
			continue
		}
		if b := m.boards[p.engine]; b != nil {
			b.worked = now
		} else {
			wanting = append(wanting, p)
		}
	}
	m.activity = seen
	maps.DeleteFunc(m.boards, func(_ Engine, b *board) bool { return min(now.Sub(b.viewed), now.Sub(b.worked)) >= boardRest })
	for _, p := range wanting[:min(len(wanting), mostBoards-len(m.boards))] {
		m.boards[p.engine] = m.newBoard(p)
		m.boards[p.engine].worked = now
	}
}

// next also takes a backlog that shrinks for movement, since another relay may do the sending.
func (a activity) next(e Engine, now time.Time) activity {
	next := a
	copy(next.earlier[:], append(a.earlier[1:], a.pending))
	next.sent = sentBy(e.State())
	if b, err := e.Backlog(); err == nil {
		next.pending, next.oldest = b.Rows["pending"], b.OldestPending
	}
	if a.pending == 0 || next.sent != a.sent || next.pending < a.pending || next.oldest < a.oldest {
		next.moved = now
	}
	return next
}

// flowOf adds to a place's backlog what the surveys have seen of it.
func (m *Many) flowOf(e Engine, b outboxdb.Backlog) admin.Flow {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.activity[e]
	flow := admin.Flow{Oldest: b.OldestPending, Newest: b.NewestPending, Grown: b.Rows["pending"] > a.earlier[0]}
	if a.pending > 0 {
		flow.Still = time.Since(a.moved)
	}
	return flow
}

// overviewWithout is for a daemon whose only outbox cannot be served. It keeps the charts, if there are any.
func (m *Many) overviewWithout(r *request, err error) view {
	d := New(Config{Destination: m.daemon.Destinations[0].Name, Sink: m.daemon.Destinations[0].Sink})
	m.mu.Lock()
	var latest time.Time
	for _, b := range m.boards {
		if b.viewed.Compare(latest) >= 0 {
			d, latest = b.Dashboard, b.viewed
		}
	}
	m.mu.Unlock()
	why, n := unservedBy(err), databaseDown
	if why.Health != unreachable {
		n.Title, n.Advice = "The outbox is not being served.", why.Cause
	}
	n.Detail = why.Detail
	return d.overviewOf(r, nil, []notice{n})
}
