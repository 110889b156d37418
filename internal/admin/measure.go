package admin

import (
	"time"

	"github.com/jackc/pgx/v5"
)

// What a status reads of one destination, at most.
const (
	laneSample = 500    // pending rows at each end of a lane
	countCap   = 10_000 // rows of each other status
	keyCap     = 1000   // blocked keys
)

const rateWindow = time.Minute

// A replayed row has waited only since its replay.
const waitingSince = `greatest(created_at, deliver_at, CASE WHEN replays > 0 THEN least(next_attempt_at, now()) END)`

const recent = `> now() - interval '1 minute'`

// Past the sample, a lane is taken to be as dense up to its last pending row.
// If all of its newest rows are recent, their pace stands for the whole minute.
const pendingSQL = `
	SELECT coalesce(sum(CASE WHEN head.n < $2::int THEN head.n
	                         ELSE round(head.n * (tail.last - head.first + 1.0) / (head.reached - head.first + 1)) END), 0)::bigint,
	       coalesce(bool_or(tail.last > head.reached), false), min(head.since),
	       coalesce(sum(tail.recent / CASE WHEN tail.recent < $2::int THEN 60
	                                       ELSE greatest(date_part('epoch', now() - greatest(least(tail.since, now()), 'epoch')), 1) END), 0)
	FROM generate_series(0, 31) l (n), LATERAL (
		SELECT count(*) AS n, min(seq) AS first, max(seq) AS reached, min(since) AS since FROM (
			SELECT seq, ` + waitingSince + ` AS since FROM outbox.messages
			WHERE destination = $1 AND lane = l.n::smallint AND status = 'pending' ORDER BY seq LIMIT $2::int) oldest
	) head, LATERAL (
		SELECT max(seq) AS last, count(*) FILTER (WHERE created_at ` + recent + `) AS recent, min(created_at) AS since FROM (
			SELECT seq, created_at FROM outbox.messages
			WHERE destination = $1 AND lane = l.n::smallint AND status = 'pending' AND seq >= head.first
			ORDER BY seq DESC LIMIT $2::int) newest
	) tail`

// tallySQL counts a status up to a cap, in the order of its index.
func tallySQL(status string) string {
	order := timeSQL + ` DESC`
	switch status {
	case "scheduled":
		order = `deliver_at`
	case "retrying", "held", "dead":
		order = `lane`
	}
	return `SELECT count(*), min(since), count(*) FILTER (WHERE created_at ` + recent + `) FROM (
		SELECT created_at, ` + waitingSince + ` AS since FROM outbox.messages
		WHERE destination = $1 AND status = '` + status + `' ORDER BY ` + order + ` LIMIT $2::int) capped`
}

// The newest final rows give the rates, over a minute or as far as they reach.
const newestFinalSQL = `
	WITH newest AS MATERIALIZED (
		SELECT status, created_at, ` + timeSQL + ` AS at FROM outbox.messages
		WHERE destination = $1 AND ` + isFinal + ` ORDER BY ` + timeSQL + ` DESC LIMIT $2::int
	), reach AS MATERIALIZED (
		SELECT greatest(now() - interval '1 minute', CASE WHEN count(*) = $2::int THEN least(min(at), now()) END) AS start FROM newest
	)
	SELECT count(*), count(*) FILTER (WHERE status = 'sent'), max(at) FILTER (WHERE status = 'sent'), min(start),
	       count(*) FILTER (WHERE status = 'sent' AND at >= start), count(*) FILTER (WHERE created_at >= start)
	FROM newest, reach`

const sentEstimateSQL = `EXPLAIN (FORMAT JSON) SELECT FROM outbox.messages WHERE destination = $1 AND status = 'sent'`

type tally struct {
	rows, recent int64
	since        time.Time
}

// measure is what the database says of one destination.
type measure struct {
	pending        Count
	pendingSince   time.Time
	pendingRate    float64
	tallies        map[string]*tally
	final, sent    int64 // among the newest final rows
	lastSent       time.Time
	windowStart    time.Time
	left, finished int64 // since windowStart: rows sent, and final rows written
	plans          []struct {
		Plan struct {
			Rows float64 `json:"Plan Rows"`
		}
	}
	blockedKeys int64
	everServed  bool
	paused      *Action
}

func (m *measure) queue(b *pgx.Batch, destination string) {
	oneRow(b.Queue(pendingSQL, destination, laneSample), &m.pending.N, &m.pending.Estimated, instant{&m.pendingSince}, &m.pendingRate)
	m.tallies = map[string]*tally{}
	for _, status := range Statuses {
		if status != "pending" && status != "sent" {
			t := &tally{}
			m.tallies[status] = t
			oneRow(b.Queue(tallySQL(status), destination, countCap+1), &t.rows, instant{&t.since}, &t.recent)
		}
	}
	oneRow(b.Queue(newestFinalSQL, destination, countCap+1),
		&m.final, &m.sent, instant{&m.lastSent}, instant{&m.windowStart}, &m.left, &m.finished)
	oneRow(b.Queue(sentEstimateSQL, destination), &m.plans)
	oneRow(b.Queue(`SELECT count(*) FROM (`+heldKeysSQL+`) keys`, destination, keyCap+1), &m.blockedKeys)
	oneRow(b.Queue(`SELECT EXISTS (SELECT FROM outbox.lanes WHERE destination = $1)`, destination), &m.everServed)
	queuePause(b, destination, &m.paused)
}

func (m *measure) status(destination string, now time.Time) Status {
	s := Status{
		Destination: destination, LastSentAt: m.lastSent, BlockedKeys: capped(m.blockedKeys, keyCap),
		EverServed: m.everServed, Paused: m.paused,
		Counts:      map[string]Count{"pending": m.pending, "sent": {N: m.sent}},
		InPerSecond: m.pendingRate, RatesEstimated: m.pending.Estimated,
	}
	if m.final > countCap {
		s.Counts["sent"] = Count{N: max(m.sent, int64(m.plans[0].Plan.Rows)), Estimated: true}
	}
	for _, status := range Statuses {
		if t := m.tallies[status]; t != nil {
			s.Counts[status] = capped(t.rows, countCap)
		}
	}
	s.Backlog = sum(m.pending, s.Counts["retrying"], s.Counts["held"])

	age := func(since time.Time) time.Duration {
		if since.IsZero() {
			return 0
		}
		return max(0, now.Sub(since))
	}
	s.oldestPending = age(m.pendingSince)
	s.OldestSeconds = max(s.oldestPending, age(m.tallies["retrying"].since), age(m.tallies["held"].since)).Seconds()

	for _, status := range unfinishedStatuses[1:] {
		s.InPerSecond += float64(m.tallies[status].recent) / rateWindow.Seconds()
		s.RatesEstimated = s.RatesEstimated || s.Counts[status].Capped
	}
	if m.final > 0 {
		window := max(age(m.windowStart), 10*time.Millisecond)
		s.InPerSecond += float64(m.finished) / window.Seconds()
		s.OutPerSecond = float64(m.left) / window.Seconds()
		s.RatesEstimated = s.RatesEstimated || window < rateWindow
	}
	switch net := s.OutPerSecond - s.InPerSecond; {
	case m.pending.N == 0:
		s.DrainSeconds = new(0.0)
	case m.paused != nil:
	case s.oldestPending < time.Second && float64(m.pending.N) <= s.OutPerSecond:
		s.DrainSeconds = new(0.0) // it keeps up, so net is only noise
	case net > 0:
		s.DrainSeconds = new(float64(m.pending.N) / net)
	}
	return s
}
