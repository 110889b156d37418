package engine

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// This file models what a relay asks of Postgres, and contract_test.go holds it
// to the SQL. Time passes between any two statements, so writers and other
// relays get in between. Listen, Purge and Backlog are not modelled.

type simClaim struct {
	*simNode
	expires time.Time
	epoch   int
	lane    int // the first asked for
	lanes   uint32
	ended   bool
}

var errEnded = errors.New("the server ended the transaction")

func (c *simClaim) holds() bool {
	return c != nil && !c.ended && !c.killed && c.epoch == c.world.epoch && time.Now().Before(c.expires)
}

func (n *simNode) Prepare(ctx context.Context) error {
	return n.statements(ctx, "prepare", 0, func() { n.world.prepared = true })
}

func (n *simNode) Poll(ctx context.Context, r outboxdb.PollRequest) (*outboxdb.Poll, error) {
	w, poll := n.world, &outboxdb.Poll{}
	var unprepared error
	err := n.statements(ctx, "poll", 0, func() {
		poll.Epoch, poll.LastSeq = strconv.Itoa(w.epoch), w.lastSeq
		if !w.prepared {
			unprepared = outboxdb.ErrUnprepared
		}
	}, func() {
		for _, writer := range w.writers {
			if r.Writers && len(writer.writes) > 0 {
				poll.Writers = append(poll.Writers, strconv.FormatUint(writer.id, 10))
			}
		}
		poll.StillOpen = w.stillOpen(r.Passed)
	}, func() {
		for i, floor := range r.Floors {
			switch lane := w.lanes[i]; lane.generation - floor.Generation {
			case 0:
			case 1:
				floor.Seq = min(floor.Seq, lane.reopened)
			default:
				floor.Seq = 0
			}
			floor.Generation = w.lanes[i].generation
			poll.Lanes[i].Floor = floor
		}
		for _, row := range w.rows {
			lane, wait := &poll.Lanes[row.Lane], within(row.nextAttempt)
			if row.status == "pending" && row.Seq >= lane.Floor.Seq {
				lane.Head = cmp.Or(lane.Head, row.Seq)
			} else if row.status == "retrying" && (!lane.HasRetry || wait < lane.RetryIn) {
				lane.HasRetry, lane.RetryIn = true, wait
			}
		}
	}, func() { poll.Paused = w.paused })
	return poll, cmp.Or(err, unprepared)
}

const day = 24 * time.Hour

func within(t time.Time) time.Duration { return min(max(0, time.Until(t)), day) }

func (n *simNode) Transactions(ctx context.Context, names []string) (map[string]uint64, error) {
	ids := map[string]uint64{}
	return ids, n.statements(ctx, "transactions", 0, func() {
		for _, writer := range n.world.writers {
			if name := strconv.FormatUint(writer.id, 10); slices.Contains(names, name) {
				ids[name] = writer.id
			}
		}
	})
}

func (n *simNode) Claim(ctx context.Context, r outboxdb.Request) (*outboxdb.Claim, error) {
	w, c := n.world, &simClaim{simNode: n, lane: r.Floors[0].Lane}
	claim := &outboxdb.Claim{Tx: c}
	err := n.statements(ctx, "claim", c.lane, func() {
		c.expires, c.epoch, claim.Now = time.Now().Add(r.Timeout), w.epoch, time.Now()
		for _, floor := range r.Floors {
			lane := &w.lanes[floor.Lane]
			if !lane.holder.holds() && lane.generation == floor.Generation && r.Epoch == strconv.Itoa(w.epoch) {
				lane.holder = c
				c.lanes |= 1 << floor.Lane
			}
		}
	})
	if claim.Lanes = c.lanes; err == nil {
		claim.Found, err = c.find(ctx, r.Limits, func() outboxdb.Found { return w.read(c.lanes, r.Read) })
	}
	if err != nil {
		c.End(ctx)
	}
	return claim, err
}

func (c *simClaim) Look(ctx context.Context, look outboxdb.Look) (outboxdb.Found, error) {
	return c.find(ctx, look.Limits, func() outboxdb.Found {
		rows := c.world.where(func(row *simRow) bool {
			return slices.Contains(look.Lanes, row.Lane) && row.status == "pending" && row.Seq >= look.First &&
				!slices.Contains(look.Skip, row.Seq) && !slices.Contains(look.Except, row.Key)
		})
		slices.SortStableFunc(rows, func(a, b *simRow) int { return cmp.Compare(a.Lane, b.Lane) })
		r := simReader{limits: look.Limits}
		r.Runs = []outboxdb.Run{r.take(rows, look.Rows)}
		return r.Found
	})
}

func (n *simNode) AnyFree(ctx context.Context) (free bool, err error) {
	err = n.statements(ctx, "any free", 0, func() {
		free = slices.ContainsFunc(n.world.lanes[:], func(l simLane) bool { return !l.holder.holds() })
	})
	return free, err
}

func (c *simClaim) find(ctx context.Context, r outboxdb.Limits, read func() outboxdb.Found) (page outboxdb.Found, err error) {
	w := c.world
	var ended error
	err = c.statements(ctx, "read", c.lane, func() { page = read() }, func() {
		if len(w.stillOpen(r.Passed)) < len(r.Passed) || w.lastSeq < r.LastSeq {
			page = outboxdb.Found{Stale: true}
		}
	}, func() {
		page.Stuck, page.Wanted = w.stuck(), w.waiters > 0
		maps.DeleteFunc(page.Stuck, func(key rules.Key, _ rules.Stuck) bool {
			return !slices.ContainsFunc(page.Rows, func(row rules.Row) bool { return keyOf(&row) == key })
		})
		if !c.holds() {
			ended = errEnded
		}
	})
	return page, cmp.Or(err, ended)
}

type simReader struct {
	outboxdb.Found
	limits outboxdb.Limits
	full   bool
}

func (r *simReader) take(rows []*simRow, most int) (run outboxdb.Run) {
	for _, row := range firstOf(rows, most) {
		size := int64(len(row.Body))
		if len(r.Rows) == 0 && !r.full {
			r.TooLarge = r.limits.Largest != 0 && size > r.limits.Largest
		}
		if r.full = r.full || r.TooLarge || (len(r.Rows) > 0 && (r.Bytes+size > r.limits.Bytes || len(r.Rows) >= r.limits.Rows)); r.full {
			break
		}
		read := row.Row
		read.IsRetry, read.Expired = row.status == "retrying", !row.expires.IsZero() && within(row.expires) == 0
		if read.AwaitsRoute = read.IsRetry && row.Attempts > 0 && !row.routeDeadline.IsZero(); read.AwaitsRoute {
			read.RouteWait = time.Until(row.routeDeadline)
		}
		r.Rows, run.Rows, r.Bytes = append(r.Rows, read), append(run.Rows, read), r.Bytes+size
	}
	run.More = len(rows) >= most || len(run.Rows) < len(rows)
	return run
}

// read is read_retries.sql and read_pending.sql.
func (w *world) read(lanes uint32, r outboxdb.Read) outboxdb.Found {
	page := simReader{limits: r.Limits}
	for _, lane := range r.Retries {
		retries := w.where(func(row *simRow) bool {
			return has(lanes, lane) && row.Lane == lane && row.status == "retrying" && within(row.nextAttempt) == 0
		})
		slices.SortStableFunc(retries, func(a, b *simRow) int { return a.nextAttempt.Compare(b.nextAttempt) })
		page.MoreRetries = page.take(retries, max(1, r.Rows/2/len(r.Retries))).More || page.MoreRetries
	}
	for _, c := range r.Cursors {
		run := page.take(w.where(func(row *simRow) bool {
			return has(lanes, c.Lane) && row.Lane == c.Lane && row.status == "pending" && row.Seq >= c.First && row.Seq <= c.Last &&
				(c.Hot && row.Key == c.Key || !c.Hot && !slices.Contains(r.Hot, row.Key))
		}), c.Rows)
		page.Runs = append(page.Runs, run)
	}
	return page.Found
}

func firstOf[T any](all []T, n int) []T { return all[:min(len(all), n)] }

func (c *simClaim) Settle(ctx context.Context, batch *rules.Batch, deleteSent bool) error {
	w, ended := c.world, errEnded
	// The second statement is the answer to the commit, which can be lost too.
	err := c.statements(ctx, "settle", c.lane, func() {
		if !c.holds() {
			return
		}
		for i, v := range batch.Verdicts {
			switch row := w.byID[batch.Rows[i].ID]; {
			case v.Status == rules.Sent:
				if row.status = "sent"; deleteSent {
					row.status = "deleted"
				}
				w.onSent(row)
			case v.Status == rules.Unconfirmed && row.status == "unconfirmed", (v.Status == rules.Retrying || v.Status == rules.Dead) && row.sendable():
				row.status, row.Attempts, row.Pushbacks, row.nextAttempt = string(v.Status), v.Attempts, v.Pushbacks, time.Now().Add(v.Wait)
				if row.routeDeadline = (time.Time{}); v.AwaitsRoute {
					row.routeDeadline = row.nextAttempt
				}
				if !row.expires.IsZero() && row.expires.Before(row.nextAttempt) {
					row.nextAttempt = row.expires
				}
			case (v.Status == rules.Held || v.Status == rules.Expired) && row.sendable():
				row.status = string(v.Status)
			}
		}
		w.reopenAt(w.free(batch.Releases()))
		c.ended, ended = true, nil
	}, func() {})
	return cmp.Or(err, ended)
}

func (c *simClaim) End(context.Context) {
	c.world.locked(func() { c.ended = true })
}

func (n *simNode) Spend(ctx context.Context, rows []*rules.Row) error {
	w, changed := n.world, errors.New("someone else has changed a claimed row")
	err := n.statements(ctx, "spend "+rows[0].ID, 0, func() {
		if !slices.ContainsFunc(rows, func(row *rules.Row) bool { return !w.byID[row.ID].sendable() }) {
			changed = nil
			for _, row := range rows {
				w.byID[row.ID].status = "unconfirmed"
			}
		}
	}, func() {})
	return cmp.Or(err, changed)
}

func (n *simNode) HeldKeys(ctx context.Context, after rules.Key, limit int) (keys []rules.Key, stuck map[rules.Key]rules.Stuck, err error) {
	order := func(a, b rules.Key) int { return cmp.Or(cmp.Compare(a.Lane, b.Lane), cmp.Compare(a.Name, b.Name)) }
	err = n.statements(ctx, "held keys", 0, func() {
		for key, s := range n.world.stuck() {
			if s.Held != 0 && order(key, after) > 0 {
				keys = append(keys, key)
			}
		}
		slices.SortFunc(keys, order)
		keys = firstOf(keys, limit)
	}, func() { stuck = n.world.stuck() })
	return keys, stuck, err
}

func (n *simNode) Reopen(ctx context.Context, lane int, releases []rules.Release) error {
	w := n.world
	return n.withLane(ctx, "reopen", lane, func(l *simLane) {
		w.free(releases)
		l.generation, l.reopened = l.generation+1, 0
		if pending := w.where(func(row *simRow) bool { return row.Lane == lane && row.status == "pending" }); pending != nil {
			l.reopened = pending[0].Seq
		}
	})
}

// withLane waits for the lane's lock.
func (n *simNode) withLane(ctx context.Context, step string, lane int, statement func(*simLane)) (err error) {
	n.world.locked(func() { n.world.waiters++ })
	defer n.world.locked(func() { n.world.waiters-- })
	for done := false; !done && err == nil; {
		err = n.statements(ctx, step, lane, func() {
			if l := &n.world.lanes[lane]; !l.holder.holds() {
				statement(l)
				done = true
			}
		})
	}
	return err
}

func (n *simNode) NextDue(ctx context.Context) (time.Duration, error) {
	wait := day
	err := n.statements(ctx, "next due", 0, func() {
		for _, row := range n.world.rows {
			if row.status == "scheduled" {
				wait = min(wait, within(row.DueAt))
			}
		}
	})
	return wait, err
}

// Promote draws seqs before it commits, so the floors must wait for it as for any writer.
func (n *simNode) Promote(ctx context.Context, limit int) (int, error) {
	w := n.world
	var writer *simWriter
	var due []*simRow
	var ended error
	err := n.statements(ctx, "promote", 0, func() {
		if writer = w.begin(); !slices.Contains(w.writers, w.promoter) {
			w.promoter = writer
			due = w.where(func(row *simRow) bool { return row.status == "scheduled" && within(row.DueAt) == 0 })
			slices.SortStableFunc(due, func(a, b *simRow) int { return a.DueAt.Compare(b.DueAt) })
			due = firstOf(due, limit)
		}
	}, func() {
		for _, row := range due {
			w.draw(writer, row, "pending")
		}
	}, func() {
		if !w.end(writer, true) {
			ended = errEnded
		}
	}, func() {})
	w.locked(func() { w.end(writer, false) })
	return len(due), cmp.Or(err, ended)
}

func (row *simRow) awaitsRoute() bool {
	return row.status == "retrying" && !row.routeDeadline.IsZero() && within(row.nextAttempt) > 0
}

func (n *simNode) ProbeRoutes(ctx context.Context, limit int) (int, error) {
	probed := map[sinks.Route]bool{}
	err := n.statements(ctx, "probe", 0, func() {
		rows := n.world.where((*simRow).awaitsRoute)
		for _, i := range n.dice("probe", 0).Perm(len(rows)) {
			if row := rows[i]; !probed[row.Route()] && len(probed) < limit {
				probed[row.Route()], row.nextAttempt = true, time.Now()
			}
		}
	})
	return len(probed), err
}

func (n *simNode) WakeRoute(ctx context.Context, route sinks.Route, lane, limit int) (woken int, err error) {
	err = n.statements(ctx, "wake", lane, func() {
		for _, row := range firstOf(n.world.where(func(row *simRow) bool { return row.Lane == lane && row.Route() == route && row.awaitsRoute() }), limit) {
			row.nextAttempt = time.Now()
			woken++
		}
	})
	return woken, err
}

// EndOverdue finds nothing, since the model's server ends every claim on time.
func (*simNode) EndOverdue(context.Context) (int, error) { return 0, nil }
