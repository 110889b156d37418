package dashboard

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	historyLength   = time.Hour + 2*time.Minute
	sampleInterval  = 2 * time.Second
	backlogInterval = 10 * time.Second
	// Latency is of the deliveries in this many samples.
	latencySamples = 5
	// A point stands for this long, after which its line has a gap.
	pointLife = 25 * time.Second
)

type point[T any] struct {
	at    time.Time
	value T
}

// track is the recent values of one thing, oldest first. Its writers add at
// most one every sampleInterval or so, which bounds it.
type track[T any] struct {
	mu     sync.Mutex
	points []point[T]
}

func (t *track[T]) add(value T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	for len(t.points) > 0 && now.Sub(t.points[0].at) > historyLength {
		t.points = t.points[1:]
	}
	t.points = append(t.points, point[T]{now, value})
}

// between returns the points after one moment, up to and including another.
func (t *track[T]) between(from, to time.Time) []point[T] {
	t.mu.Lock()
	defer t.mu.Unlock()
	after := func(moment time.Time) int {
		i, _ := slices.BinarySearchFunc(t.points, moment.Add(1), func(p point[T], m time.Time) int { return p.at.Compare(m) })
		return i
	}
	return t.points[after(from):after(to)]
}

// levels gives the latest value at each step of a window.
func levels[T any](t *track[T], w window, pick func(T) float64) []float64 {
	return w.each(func(at time.Time) float64 {
		if points := t.between(at.Add(-pointLife), at); len(points) > 0 {
			return pick(points[len(points)-1].value)
		}
		return math.NaN()
	})
}

// peaks gives the highest value in each step of a window, so that a long step hides none.
func (h *history) peaks(w window, pick func(counters) float64) []float64 {
	return w.each(func(at time.Time) float64 {
		peak := math.NaN()
		for _, p := range h.counters.between(at.Add(-max(w.step(), 3*sampleInterval/2)), at) {
			if v := pick(p.value); math.IsNaN(peak) || v > peak {
				peak = v
			}
		}
		return peak
	})
}

// changes compares the counters at each step with those a while before it.
func (h *history) changes(w window, over time.Duration, compare func(before, after point[counters]) float64) []float64 {
	return w.each(func(at time.Time) float64 {
		if points := h.counters.between(at.Add(-max(over, w.step())-sampleInterval), at); len(points) > 1 {
			return compare(points[0], points[len(points)-1])
		}
		return math.NaN()
	})
}

type history struct {
	counters track[counters]
	delays   []engine.Spread // the latest few samples, which only the recorder uses
	backlog  track[backlog]
	rates    track[rates]
}

// counters is what this relay has sent since it started, and how long that has lately taken.
type counters struct{ sent, median, slowest float64 }

type backlog struct{ pending, stuck, dead float64 }

type rates struct{ in, out float64 }

func (d *Dashboard) readCounters() counters {
	s, h := d.config.Engine.State(), &d.history
	h.delays = append(h.delays[max(0, len(h.delays)-latencySamples):], s.Delays)
	return counters{sentBy(s), s.Delays.Quantile(.5, h.delays[0]), s.Delays.Quantile(.99, h.delays[0])}
}

func sentBy(s engine.State) float64 { return float64(s.Settled[rules.Sent]) }

// sendRate averages over a minute even in the relay's first, to match the rates
// that come from the database.
func sendRate(before, after point[counters]) float64 {
	return (after.value.sent - before.value.sent) / max(after.at.Sub(before.at), time.Minute).Seconds()
}

// Record keeps the charts' history until the context ends.
func (d *Dashboard) Record(ctx context.Context) {
	go func() {
		for batches := 0.0; ctx.Err() == nil; _ = wait.For(ctx, backlogInterval) {
			batches = d.recordBacklog(batches)
		}
	}()
	for ; ctx.Err() == nil; _ = wait.For(ctx, sampleInterval) {
		d.history.counters.add(d.readCounters())
	}
}

// recordBacklog lets someone who comes late see how a backlog grew. It costs
// what a scrape does, so it rests while the relay is idle or the overview is open.
func (d *Dashboard) recordBacklog(batchesBefore float64) (batches float64) {
	s, now := d.config.Engine.State(), time.Now()
	idle := s.BatchRows.Sum == batchesBefore && s.SinkUp
	if !idle && s.DatabaseUp && len(d.history.rates.between(now.Add(-backlogInterval), now)) == 0 {
		if b, err := d.config.Engine.Backlog(); err == nil {
			d.history.backlog.add(backlog{float64(b.Rows["pending"]), float64(b.Rows["retrying"] + b.Rows["held"]), float64(b.Rows["dead"])})
		}
	}
	return s.BatchRows.Sum
}
