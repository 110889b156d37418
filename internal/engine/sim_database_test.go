package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
)

// This file models what internal/store asks of Postgres. Time passes between
// any two statements, so writers and other relays get in between.

type simRow struct {
	rules.Row
	status  string // "open" until its transaction ends
	due     time.Time
	follows []*simRow // the rows that the contract puts before it
	poison  bool
	copies  int
}

type simWriter struct {
	id   uint64
	rows []*simRow
}

type simLane struct {
	generation, reopened int64
	holder               *simClaim
}

type simClaim struct {
	*simNode
	expires time.Time
	epoch   int
	lane    int
	ended   bool
}

func (c *simClaim) holds() bool {
	return c != nil && !c.ended && !c.killed && c.epoch == c.world.epoch && time.Now().Before(c.expires)
}

func (w *world) stillOpen(ids []uint64) []uint64 {
	return slices.DeleteFunc(slices.Clone(ids), func(id uint64) bool {
		return !slices.ContainsFunc(w.writers, func(o *simWriter) bool { return o.id == id })
	})
}

func (w *world) stuck() map[rules.Key]rules.Stuck {
	all := map[rules.Key]rules.Stuck{}
	for _, row := range w.rows {
		key := rules.Key{Lane: row.Lane, Name: row.Key}
		s := all[key]
		switch row.status {
		case "retrying":
			s.Retrying = cmp.Or(s.Retrying, row.Seq)
		case "dead":
			s.Dead = cmp.Or(s.Dead, row.Seq)
		case "held":
			s.Held = cmp.Or(s.Held, row.Seq)
		default:
			continue
		}
		all[key] = s
	}
	return all
}

// release frees held rows, and reopens their lanes at the lowest of them.
func (w *world) release(releases []rules.Release) {
	lowest := map[int]int64{}
	for _, row := range w.rows {
		for i := range releases {
			if r := &releases[i]; row.status == "held" && row.Key == r.Key.Name && r.Rows > 0 {
				r.Rows--
				row.status, lowest[row.Lane] = "pending", cmp.Or(lowest[row.Lane], row.Seq)
			}
		}
	}
	for lane, seq := range lowest {
		w.lanes[lane].generation++
		w.lanes[lane].reopened = seq
	}
}

func (n *simNode) Poll(ctx context.Context, look outboxdb.PollRequest) (*outboxdb.Poll, error) {
	w, s := n.world, &outboxdb.Poll{}
	return s, n.statements(ctx, "poll", 0, func() {
		s.Epoch, s.LastSeq = strconv.Itoa(w.epoch), w.lastSeq
	}, func() {
		for _, writer := range w.writers {
			if look.Writers && len(writer.rows) > 0 {
				s.Writers = append(s.Writers, strconv.FormatUint(writer.id, 10))
			}
		}
		s.StillOpen = w.stillOpen(look.Passed)
	}, func() {
		for i, floor := range look.Floors {
			switch lane := w.lanes[i]; lane.generation - floor.Generation {
			case 0:
			case 1:
				floor.Seq = min(floor.Seq, lane.reopened)
			default:
				floor.Seq = 0
			}
			floor.Generation = w.lanes[i].generation
			s.Lanes[i].Floor = floor
		}
		for _, row := range w.rows {
			lane, wait := &s.Lanes[row.Lane], max(0, time.Until(row.due))
			if row.status == "pending" && row.Seq >= lane.Floor.Seq {
				lane.Head = cmp.Or(lane.Head, row.Seq)
			} else if row.status == "retrying" && (!lane.HasRetry || wait < lane.RetryIn) {
				lane.HasRetry, lane.RetryIn = true, wait
			}
		}
	})
}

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
	claim := &outboxdb.Claim{Settler: c}
	err := n.statements(ctx, "claim", c.lane, func() {
		c.expires, c.epoch, claim.Now = time.Now().Add(r.Timeout), w.epoch, time.Now()
		for _, floor := range r.Floors {
			lane := &w.lanes[floor.Lane]
			if !lane.holder.holds() && lane.generation == floor.Generation && r.Epoch == strconv.Itoa(w.epoch) {
				lane.holder = c
				claim.Lanes |= 1 << floor.Lane
			}
		}
	}, func() {
		for _, floor := range r.Floors {
			if has(claim.Lanes, floor.Lane) && c.holds() {
				w.read(claim, r, floor)
			}
		}
	}, func() {
		claim.Stuck = w.stuck()
		if len(w.stillOpen(r.Passed)) < len(r.Passed) || !c.holds() {
			claim.Rows = nil
		}
	})
	if err != nil {
		c.End(ctx)
	}
	return claim, err
}

func (w *world) read(claim *outboxdb.Claim, r outboxdb.Request, floor outboxdb.Floor) {
	most := max(1, r.Rows/len(r.Floors))
	var retries, pending []rules.Row
	for _, row := range w.rows {
		switch {
		case row.Lane != floor.Lane:
		case row.status == "retrying" && !row.due.After(time.Now()) && !has(r.NoRetries, row.Lane):
			retries = append(retries, row.Row)
			retries[len(retries)-1].IsRetry = true
		case row.status == "pending" && row.Seq >= floor.Seq:
			pending = append(pending, row.Row)
		}
	}
	rows := slices.Concat(retries[:min(len(retries), (most+1)/2)], pending)
	claim.Full = claim.Full || len(rows) >= most
	claim.Rows = append(claim.Rows, rows[:min(len(rows), most)]...)
}

func (c *simClaim) Settle(ctx context.Context, batch *rules.Batch, _ bool) error {
	lost := errors.New("the server ended the claim")
	// The second statement is the answer to the commit, which can be lost too.
	err := c.statements(ctx, "settle", c.lane, func() {
		if !c.holds() {
			return
		}
		for i, v := range batch.Verdicts {
			row := c.world.byID[batch.Rows[i].ID]
			if open := row.status == "pending" || row.status == "retrying"; v.Status == rules.Sent || (open && v.Status != rules.Unchanged) {
				row.status, row.due = string(v.Status), time.Now().Add(v.Wait)
				row.Attempts, row.Pushbacks = max(row.Attempts, v.Attempts), max(row.Pushbacks, v.Pushbacks)
				c.world.check(v.Status != rules.Sent || row.copies > 0, "%s is marked sent, but never arrived", row.ID)
			}
		}
		c.world.release(batch.Releases())
		c.ended, lost = true, nil
	}, func() {})
	return cmp.Or(err, lost)
}

func (c *simClaim) End(context.Context) {
	c.world.locked(func() { c.ended = true })
}

func (n *simNode) HeldKeys(ctx context.Context, _ rules.Key, _ int) (keys []rules.Key, stuck map[rules.Key]rules.Stuck, err error) {
	err = n.statements(ctx, "held keys", 0, func() {
		stuck = n.world.stuck()
		for key, s := range stuck {
			if s.Held != 0 {
				keys = append(keys, key)
			}
		}
	})
	return keys, stuck, err
}

func (n *simNode) Reopen(ctx context.Context, lane int, releases []rules.Release) error {
	return n.statements(ctx, "reopen", lane, func() {
		if l := &n.world.lanes[lane]; !l.holder.holds() {
			next := l.generation + 1
			n.world.release(releases)
			l.generation, l.reopened = next, 0
		}
	})
}

func (n *simNode) Prepare(ctx context.Context) error {
	return n.statements(ctx, "prepare", 0, func() {})
}
func (*simNode) NextDue(context.Context) (time.Duration, error) { return time.Hour, nil }
func (*simNode) EndOverdue(context.Context) (int, error)        { return 0, nil }
