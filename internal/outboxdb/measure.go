package outboxdb

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
)

// What Measure reads of one destination, at most.
const (
	laneSample = 500    // pending rows at each end of a lane
	CountCap   = 10_000 // rows of each other status
	keyCap     = 1000   // blocked keys
)

// Count is a number of rows that may not be exact.
type Count struct {
	N         int64 `json:"count"`
	Capped    bool  `json:"capped"`    // counting stopped here, so there may be more
	Estimated bool  `json:"estimated"` // from a sample
}

// String gives 1,200 or 10,000+ or ~52,000.
func (c Count) String() string {
	text := strconv.FormatInt(c.N, 10)
	for i := len(text) - 3; i > 0; i -= 3 { // by hand, to keep a library out of embedded relays
		text = text[:i] + "," + text[i:]
	}
	switch {
	case c.Estimated:
		return "~" + text
	case c.Capped:
		return text + "+"
	}
	return text
}

// capped takes a count that stopped at one more than most.
func capped(n, most int64) Count { return Count{N: min(n, most), Capped: n > most} }

// Measure is what the database says of one destination.
type Measure struct {
	Service
	Counts      map[string]Count         // has each of Statuses
	Waited      map[string]time.Duration // the longest wait among the rows counted, by unfinished status
	Pending     Pending
	BlockedKeys Count
	LastSent    time.Time
	Retries     Retries
	Causes      map[string]string // the last error of one dead and one retrying row
	Hazards     []Hazard
	// UnfinishedRate is how many of the unfinished rows were written a second, over the last minute.
	UnfinishedRate float64
	// In the last Window, a minute at most, Sent rows were sent, and Written of
	// the final rows were written. It is 0 if there are no final rows.
	Window        time.Duration
	Sent, Written int64
	// Retained is whether sent rows reach back that far. If not, retention may have removed some.
	Retained bool
}

var pendingRateSQL, newestFinalSQL, waitingSince = statement("pending_rate"), statement("newest_final"), statement("waiting_since")

// Measure reads these destinations in one snapshot. It also returns the time,
// and up to 100 destinations that have ever had a relay.
func (s Store) Measure(ctx context.Context, destinations []string) (measures []Measure, now time.Time, served []string, err error) {
	measures = make([]Measure, len(destinations))
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	tx, err := s.db.open(ctx, oneSnapshot, time.Minute, func(b *pgx.Batch) {
		b.Queue(planByValues)
		var name string
		oneRow(b.Queue(`SELECT now()`), instant{&now})
		eachRow(b.Queue(destinationsIn("lanes", `true`), maxDestinations), []any{&name}, func() { served = append(served, name) })
		for i, destination := range destinations {
			measures[i].queueCounts(b, destination)
			measures[i].queueSent(b, destination)
			measures[i].queueCauses(b, destination)
			measures[i].Retries.queue(b, destination)
			s.db.queueService(b, destination, &measures[i].Service)
		}
	})
	if err != nil {
		return nil, now, nil, Advise(err)
	}
	defer tx.End(ctx)
	for i := 0; i < len(destinations) && err == nil; i++ {
		measures[i].Hazards, _, err = s.db.hazards(ctx, tx.run, destinations[i], false)
	}
	return measures, now, served, Advise(err)
}

func (m *Measure) queueCounts(b *pgx.Batch, destination string) {
	m.Counts, m.Waited = map[string]Count{}, map[string]time.Duration{}
	var (
		waited    time.Duration
		n, recent int64
	)
	m.Pending.queue(b, destination, ZeroFloors(), laneSample)
	eachRow(b.Queue(pendingRateSQL, destination, laneSample), []any{&m.UnfinishedRate},
		func() { m.Counts["pending"], m.Waited["pending"] = m.Pending.Count, m.Pending.Oldest })
	for _, status := range Statuses {
		if status == "pending" || status == "sent" {
			continue
		}
		sql := `SELECT count(*), ` + longestWait + `, count(*) FILTER (WHERE created_at > now() - interval '1 minute')` +
			firstOf(status, `created_at, `+waitingSince+` AS since`)
		eachRow(b.Queue(sql, destination, CountCap+1), []any{&n, &waited, &recent}, func() {
			if m.Counts[status] = capped(n, CountCap); slices.Contains(Unfinished, status) {
				m.Waited[status] = waited
				m.UnfinishedRate += float64(recent) / time.Minute.Seconds()
			}
		})
	}
	eachRow(b.Queue(`SELECT count(*) FROM (`+heldKeysSQL+`) keys`, destination, BeforeAllKeys.Lane, "", keyCap+1),
		[]any{&n}, func() { m.BlockedKeys = capped(n, keyCap) })
}

func (m *Measure) queueCauses(b *pgx.Batch, destination string) {
	m.Causes = map[string]string{}
	var cause string
	for _, status := range []string{"dead", "retrying"} {
		eachRow(b.Queue(`SELECT last_error`+firstOf(status, `last_error`)+` WHERE last_error <> ''`, destination, 1),
			[]any{&cause}, func() { m.Causes[status] = cause })
	}
}

// queueSent counts the sent rows among the newest final ones. The planner's
// estimate of the rest would grow with the table, also while nothing is sent.
func (m *Measure) queueSent(b *pgx.Batch, destination string) {
	var final, sent int64
	eachRow(b.Queue(newestFinalSQL, destination, CountCap+1), []any{&final, &sent, instant{&m.LastSent}, &m.Window, &m.Sent, &m.Written}, func() {
		m.Counts["sent"] = Count{N: min(sent, CountCap), Capped: final > CountCap}
		m.Retained = sent > m.Sent || final > CountCap && sent > 0
		if final > 0 {
			m.Window = max(m.Window, 10*time.Millisecond)
		}
	})
}

const (
	pendingSample = 3000    // rows counted in a lane; the rest is estimated
	waitingCap    = 100_000 // rows counted in each other status
)

// Backlog counts a destination's unfinished rows, at a bounded cost.
type Backlog struct {
	Rows map[string]int64 // by status
	// These are the ages of the oldest and the newest row that could be sent now.
	OldestPending, NewestPending time.Duration
	// OldestRetrying is that of the oldest of the retrying rows that were counted.
	OldestRetrying time.Duration
}

var longestWait = statement("longest_wait")

// firstOf is a subquery for the first $2 rows of a status, in the order of its index.
func firstOf(status, columns string) string {
	order := timeSQL + ` DESC`
	switch status {
	case "scheduled":
		order = `deliver_at`
	case "retrying", "held", "dead":
		order = `lane`
	}
	return ` FROM (SELECT ` + columns + ` FROM outbox.messages
		WHERE destination = $1 AND status = '` + status + `' ORDER BY ` + order + ` LIMIT $2::int) capped`
}

// Backlog measures the rows at or above the floors.
func (q *Queue) Backlog(ctx context.Context, floors [Lanes]Floor) (Backlog, error) {
	backlog := Backlog{Rows: map[string]int64{}}
	var pending Pending
	err := q.transact(ctx, func(b *pgx.Batch) {
		pending.queue(b, q.destination, floors, pendingSample)
		oneRow(b.Queue(`SELECT `+longestWait+firstOf("retrying", `greatest(created_at, deliver_at) AS since`), q.destination, waitingCap),
			&backlog.OldestRetrying)
		var n int64
		for _, status := range Unfinished[1:] {
			eachRow(b.Queue(`SELECT count(*)`+firstOf(status, ``), q.destination, waitingCap), []any{&n}, func() { backlog.Rows[status] = n })
		}
	})
	backlog.Rows["pending"], backlog.OldestPending, backlog.NewestPending = pending.N, pending.Oldest, pending.Newest
	return backlog, err
}

// ZeroFloors returns floors that hide nothing.
func ZeroFloors() (floors [Lanes]Floor) {
	for lane := range floors {
		floors[lane].Lane = lane
	}
	return floors
}
