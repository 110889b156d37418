package engine

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// TestDatabaseContract holds Postgres and the simulation's model of it to the
// same answers. Rows get their seqs from 1, in the order that they are given.
func TestDatabaseContract(t *testing.T) {
	for name, clause := range clauses {
		for sideName, newSide := range map[string]func(*testing.T) side{"postgres": newPostgresSide, "model": newModelSide} {
			t.Run(name+"/"+sideName, func(t *testing.T) {
				t.Parallel()
				c := &contract{Assertions: require.New(t), side: newSide(t), t: t, ctx: t.Context()}
				c.NoError(c.Prepare(c.ctx))
				clause(c)
			})
		}
	}
}

var clauses = map[string]func(*contract){
	"a poll finds heads and retries": func(c *contract) {
		c.insert(given{name: "h", status: "held"}, given{name: "a"}, given{name: "b"},
			given{name: "c", lane: 1, status: "retrying", retryIn: 2 * time.Hour}, given{name: "d", lane: 1, status: "retrying", retryIn: time.Hour},
			given{name: "e", lane: 2, status: "retrying", retryIn: -time.Hour}, given{name: "f", lane: 3, status: "retrying", retryIn: 9 * day})
		poll := c.poll()
		c.EqualValues(7, poll.LastSeq)
		c.Equal(outboxdb.LaneState{Head: 2}, poll.Lanes[0])
		c.InDelta(60, poll.Lanes[1].RetryIn.Minutes(), 5)
		c.Equal(outboxdb.LaneState{Floor: outboxdb.Floor{Lane: 2}, HasRetry: true}, poll.Lanes[2])
		c.Equal(day, poll.Lanes[3].RetryIn)
		c.EqualValues(3, c.poll(outboxdb.Floor{Seq: 3}).Lanes[0].Head)
	},
	"a writer is known while it is open": func(c *contract) {
		commit := c.begin(given{name: "late"})
		c.insert(given{name: "a"})
		poll := c.poll()
		c.EqualValues(2, poll.LastSeq)
		c.Len(poll.Writers, 1)
		ids, err := c.Transactions(c.ctx, poll.Writers)
		c.NoError(err)
		c.passed = []uint64{ids[poll.Writers[0]]}
		c.Equal(c.passed, c.poll().StillOpen)
		c.Equal("a", names(c.peek(outboxdb.Request{})))

		commit()
		c.Empty(c.poll().Writers)
		c.Empty(c.poll().StillOpen)
		claim := c.peek(outboxdb.Request{})
		c.True(claim.Stale)
		c.Empty(claim.Rows)
	},
	"a lost epoch stops polls and claims": func(c *contract) {
		c.insert(given{name: "a"})
		old := c.poll().Epoch
		c.loseEpoch()
		_, err := c.Poll(c.ctx, outboxdb.PollRequest{Floors: outboxdb.ZeroFloors()})
		c.ErrorIs(err, outboxdb.ErrUnprepared)
		c.NoError(c.Prepare(c.ctx))
		c.Zero(c.peek(outboxdb.Request{Epoch: old}).Lanes)
		c.Equal("a", names(c.peek(outboxdb.Request{})))
	},
	"a lane has one holder": func(c *contract) {
		c.insert(given{name: "a"}, given{name: "b", lane: 1})
		first := c.claim(outboxdb.Request{})
		both := outboxdb.Request{Floors: []outboxdb.Floor{{Lane: 1}, {Lane: 0}}}
		second := c.peek(both)
		c.EqualValues(0b10, second.Lanes)
		c.Equal("b", names(second))
		first.End(c.ctx)
		c.Equal("b a", names(c.peek(both)))
	},
	"an overdue claim loses its lane and marks nothing": func(c *contract) {
		c.insert(given{name: "a"})
		claim := c.claim(outboxdb.Request{Timeout: 2 * time.Second})
		for deadline := time.Now().Add(patience); c.peek(outboxdb.Request{}).Lanes == 0; time.Sleep(100 * time.Millisecond) {
			c.True(time.Now().Before(deadline), "the lane never came free")
		}
		c.Error(claim.Settle(c.ctx, judged(claim, rules.Verdict{Status: rules.Sent}), false))
		c.Equal("a:pending", c.statuses())
	},
	"a batch keeps to its limits": func(c *contract) {
		c.insert(given{name: "a", size: 10}, given{name: "b", size: 10}, given{name: "c", size: 10}, given{name: "d", lane: 1, size: 10})
		both := []outboxdb.Floor{{Lane: 0}, {Lane: 1}}
		for _, want := range []struct {
			floors []outboxdb.Floor
			outboxdb.Read
			names          string
			full, tooLarge bool
		}{
			{both, outboxdb.Read{}, "a b c d", false, false},
			{[]outboxdb.Floor{{Seq: 2}}, outboxdb.Read{}, "b c", false, false},
			{both, outboxdb.Read{Limits: outboxdb.Limits{Rows: 4}}, "a b d", true, false},
			{both, outboxdb.Read{Limits: outboxdb.Limits{Rows: 1}}, "a", true, false},
			{both, outboxdb.Read{Limits: outboxdb.Limits{Bytes: 30}}, "a b c", true, false},
			{both, outboxdb.Read{Limits: outboxdb.Limits{Bytes: 5}}, "a", true, false},
			{both, outboxdb.Read{Limits: outboxdb.Limits{Bytes: 5, Largest: 5}}, "", true, true},
		} {
			claim := c.peek(outboxdb.Request{Floors: want.floors, Read: want.Read})
			full := slices.ContainsFunc(claim.Runs, func(run outboxdb.Run) bool { return run.More })
			c.Equal([]any{want.names, want.full, want.tooLarge}, []any{names(claim), full, claim.TooLarge}, "%+v", want.Read)
			for _, row := range claim.Rows {
				c.Len(row.Body, 10)
			}
		}
	},
	"due retries go first, the oldest first, and take half at most": func(c *contract) {
		c.insert(given{name: "a"}, given{name: "b", status: "retrying", retryIn: -time.Minute},
			given{name: "c", status: "retrying", retryIn: -time.Hour}, given{name: "d", status: "retrying", retryIn: time.Hour})
		claim := c.peek(outboxdb.Request{Read: outboxdb.Read{Limits: outboxdb.Limits{Rows: 2}}})
		c.Equal("c a", names(claim))
		c.True(claim.Rows[0].IsRetry && !claim.Rows[1].IsRetry)
		c.Equal("c b", names(c.peek(outboxdb.Request{Floors: []outboxdb.Floor{{Seq: 9}}})), "retries have no floor")
		c.Equal("a", names(c.peek(outboxdb.Request{Read: outboxdb.Read{Retries: []int{}}})))
	},
	"a hot key has a cursor of its own": func(c *contract) {
		c.insert(given{name: "a", key: "hot"}, given{name: "b", key: "hot"}, given{name: "c"}, given{name: "d", key: "hot"}, given{name: "e"})
		hot := c.key("hot", 0).Name
		claim := c.peek(outboxdb.Request{Read: outboxdb.Read{Hot: []string{hot}, Cursors: []outboxdb.Cursor{
			{Last: 4, Rows: 9}, {Hot: true, Key: hot, First: 2, Last: 9, Rows: 1},
		}}})
		c.Equal("c b", names(claim))
		c.Equal([]outboxdb.Run{{Rows: claim.Rows[:1]}, {Rows: claim.Rows[1:], More: true}}, claim.Runs)
	},
	"a look finds what has committed since, below what was read too, in the claim's lanes": func(c *contract) {
		commit := c.begin(given{name: "late"})
		c.insert(given{name: "a"})
		claim := c.claim(outboxdb.Request{})
		c.Equal("a", names(claim))
		commit()
		c.insert(given{name: "b"}, given{name: "c", lane: 1}, given{name: "d", key: "hot"})
		page, err := claim.Look(c.ctx, outboxdb.Look{
			Lanes: []int{0}, Skip: []int64{2}, Except: []string{c.key("hot", 0).Name}, Limits: outboxdb.Limits{Rows: 9, Bytes: 9},
		})
		c.NoError(err)
		c.Equal("late b", names(&outboxdb.Claim{Found: page}))
		c.False(page.Wanted)
	},
	"a lane is free until the last is claimed": func(c *contract) {
		floors := outboxdb.ZeroFloors()
		for _, step := range []struct {
			floors []outboxdb.Floor
			free   bool
		}{{floors[1:], true}, {floors[:1], false}} {
			c.claim(outboxdb.Request{Floors: step.floors})
			free, err := c.AnyFree(c.ctx)
			c.NoError(err)
			c.Equal(step.free, free)
		}
	},
	"a read is void once the sequence has gone back": func(c *contract) {
		c.insert(given{name: "a"})
		c.Equal("a", names(c.peek(outboxdb.Request{Read: outboxdb.Read{Limits: outboxdb.Limits{LastSeq: 1}}})))
		c.True(c.peek(outboxdb.Request{Read: outboxdb.Read{Limits: outboxdb.Limits{LastSeq: 2}}}).Stale)
	},
	"a look says that someone waits for a lane": func(c *contract) {
		claim, reopened := c.claim(outboxdb.Request{}), make(chan error)
		go func() { reopened <- c.Reopen(c.ctx, 0, nil) }()
		for deadline, wanted := time.Now().Add(patience), false; !wanted; time.Sleep(50 * time.Millisecond) {
			page, err := claim.Look(c.ctx, outboxdb.Look{})
			c.NoError(err)
			c.True(time.Now().Before(deadline), "it never did")
			wanted = page.Wanted
		}
		claim.End(c.ctx)
		c.NoError(<-reopened)
	},
	"rows that await a route are probed one at a time, and woken together": func(c *contract) {
		c.insert(given{name: "a"}, given{name: "a"}, given{name: "a"}, given{name: "b"})
		awaits := rules.Verdict{Status: rules.Retrying, Attempts: 1, Wait: time.Hour, AwaitsRoute: true}
		c.settle(c.claim(outboxdb.Request{}), false, awaits, awaits, awaits, rules.Verdict{Status: rules.Retrying, Attempts: 1, Wait: time.Hour})
		c.Empty(c.peek(outboxdb.Request{}).Rows)
		n, err := c.ProbeRoutes(c.ctx, 9)
		c.NoError(err)
		c.Equal(1, n)
		claim := c.peek(outboxdb.Request{})
		c.Equal("a", names(claim))
		c.True(claim.Rows[0].AwaitsRoute)
		c.InDelta(60, claim.Rows[0].RouteWait.Minutes(), 5)
		for topic, want := range map[string]int{"a": 2, "b": 0} {
			n, err = c.WakeRoute(c.ctx, sinks.Route{Topic: topic}, 0, 9)
			c.NoError(err)
			c.Equal(want, n)
		}
		c.Equal("a a a", names(c.peek(outboxdb.Request{})))
	},
	"a claim says what is stuck in the keys that it read": func(c *contract) {
		c.insert(given{name: "a", status: "dead"}, given{name: "b", status: "retrying", retryIn: time.Hour},
			given{name: "c", status: "held"}, given{name: "d", status: "held"}, given{name: "e"}, given{name: "f", key: "other", status: "dead"})
		c.Equal(map[rules.Key]rules.Stuck{c.key("", 0): {Dead: 1, Retrying: 2, Held: 3}}, c.peek(outboxdb.Request{}).Stuck)
	},
	"verdicts are stored": func(c *contract) {
		c.insert(given{name: "a"}, given{name: "b"}, given{name: "c"}, given{name: "d"}, given{name: "e", expiresIn: -time.Hour}, given{name: "f"})
		claim := c.claim(outboxdb.Request{})
		c.True(claim.Rows[4].Expired && !claim.Rows[5].Expired)
		c.settle(claim, false, rules.Verdict{Status: rules.Sent}, rules.Verdict{Status: rules.Retrying, Attempts: 2, Pushbacks: 3},
			rules.Verdict{Status: rules.Dead}, rules.Verdict{Status: rules.Held}, rules.Verdict{Status: rules.Expired}, rules.Verdict{})
		c.Equal("a:sent b:retrying c:dead d:held e:expired f:pending", c.statuses())
		claim = c.claim(outboxdb.Request{})
		c.Equal([]int{2, 3}, []int{claim.Rows[0].Attempts, claim.Rows[0].Pushbacks})
		c.settle(claim, true, rules.Verdict{Status: rules.Sent}, rules.Verdict{})
		c.Equal("a:sent c:dead d:held e:expired f:pending", c.statuses())
	},
	"a retry waits, but not past its expiry": func(c *contract) {
		c.insert(given{name: "a"}, given{name: "b", lane: 1, expiresIn: time.Hour})
		retry := rules.Verdict{Status: rules.Retrying, Wait: 2 * time.Hour}
		c.settle(c.claim(outboxdb.Request{Floors: []outboxdb.Floor{{Lane: 0}, {Lane: 1}}}), false, retry, retry)
		c.InDelta(120, c.poll().Lanes[0].RetryIn.Minutes(), 5)
		c.InDelta(60, c.poll().Lanes[1].RetryIn.Minutes(), 5)
	},
	"only a confirm overrides a change by hand": func(c *contract) {
		c.insert(given{name: "a"}, given{name: "b"}, given{name: "c"})
		claim := c.claim(outboxdb.Request{})
		for _, name := range []string{"a", "b", "c"} {
			c.setByHand(name, "discarded")
		}
		c.settle(claim, false, rules.Verdict{Status: rules.Sent}, rules.Verdict{Status: rules.Dead}, rules.Verdict{Status: rules.Held})
		c.Equal("a:sent b:discarded c:discarded", c.statuses())
	},
	"a finished row frees held ones and reopens their lane": func(c *contract) {
		c.insert(given{name: "a", status: "retrying"}, given{name: "b", status: "held"}, given{name: "c", status: "held"}, given{name: "d", status: "held"})
		claim := c.claim(outboxdb.Request{})
		batch := rules.NewBatch(rules.Policy{}, claim.Rows, claim.Stuck)
		batch.Record(batch.Wave(), []sinks.Result{{Outcome: sinks.Confirmed}})
		c.NoError(claim.Settle(c.ctx, batch, false))
		c.Equal("a:sent b:pending c:pending d:held", c.statuses())
		c.reopenedAt(2)
	},
	"held keys come in pages": func(c *contract) {
		c.insert(given{name: "a", key: "a", lane: 1, status: "held"}, given{name: "b", key: "c", status: "held"},
			given{name: "c", key: "b", status: "dead"}, given{name: "d", key: "b", status: "held"}, given{name: "e", key: "a", status: "dead"})
		keys, stuck, err := c.HeldKeys(c.ctx, outboxdb.BeforeAllKeys, 2)
		c.NoError(err)
		c.Equal([]rules.Key{c.key("b", 0), c.key("c", 0)}, keys)
		c.Equal(rules.Stuck{Dead: 3, Held: 4}, stuck[keys[0]])
		keys, _, err = c.HeldKeys(c.ctx, keys[1], 2)
		c.NoError(err)
		c.Equal([]rules.Key{c.key("a", 1)}, keys)
	},
	"reopening goes back to the first pending row, and waits for the lane": func(c *contract) {
		c.insert(given{name: "a", status: "sent"}, given{name: "b", key: "other"}, given{name: "c", status: "held"}, given{name: "d", status: "held"})
		c.NoError(c.Reopen(c.ctx, 0, []rules.Release{{Key: c.key("", 0), Rows: 1}}))
		c.Equal("a:sent b:pending c:pending d:held", c.statuses())
		c.reopenedAt(2)
		c.NoError(c.Reopen(c.ctx, 0, nil))
		c.Equal(outboxdb.Floor{Generation: 2}, c.poll(outboxdb.Floor{Seq: 9}).Lanes[0].Floor, "only the last reopening is noted")

		c.claim(outboxdb.Request{})
		ctx, cancel := context.WithTimeout(c.ctx, 300*time.Millisecond)
		defer cancel()
		c.Error(c.Reopen(ctx, 0, nil))
	},
	"spending takes all rows or none, and commits by itself": func(c *contract) {
		c.insert(given{name: "a"}, given{name: "b"}, given{name: "c"}, given{name: "d"})
		claim := c.claim(outboxdb.Request{})
		rows := claim.Rows
		c.NoError(c.Spend(c.ctx, []*rules.Row{&rows[0], &rows[1], &rows[2]}))
		c.Error(c.Spend(c.ctx, []*rules.Row{&rows[3], &rows[0]}))
		c.Equal("a:unconfirmed b:unconfirmed c:unconfirmed d:pending", c.statuses())
		c.settle(claim, false, rules.Verdict{Status: rules.Sent}, rules.Verdict{Status: rules.Unconfirmed},
			rules.Verdict{Status: rules.Retrying}, rules.Verdict{Status: rules.Unconfirmed})
		c.Equal("a:sent b:unconfirmed c:unconfirmed d:pending", c.statuses())
	},
	"due rows get new seqs in the order of their times": func(c *contract) {
		c.Equal(day, c.nextDue())
		c.insert(given{name: "a", dueIn: -time.Minute}, given{name: "b", dueIn: -time.Hour}, given{name: "c", dueIn: -time.Hour},
			given{name: "d", dueIn: time.Hour}, given{name: "e"})
		c.Zero(c.nextDue())
		c.Equal("e", names(c.peek(outboxdb.Request{})))
		for _, want := range []int{2, 1, 0} {
			n, err := c.Promote(c.ctx, 2)
			c.NoError(err)
			c.Equal(want, n)
		}
		c.Equal("d:scheduled e:pending b:pending c:pending a:pending", c.statuses())
		c.EqualValues(8, c.poll().LastSeq)
		c.InDelta(60, c.nextDue().Minutes(), 5)
	},
	"a replay keeps its seq and reopens its lane": func(c *contract) {
		c.insert(given{name: "a", status: "discarded"}, given{name: "b", status: "sent"}, given{name: "c", status: "sent"}, given{name: "d"})
		c.replayAll(0)
		c.reopenedAt(2)
		claim := c.peek(outboxdb.Request{})
		c.Equal("b c d", names(claim))
		c.Equal([]int{1, 1, 0}, []int{claim.Rows[0].Replays, claim.Rows[1].Replays, claim.Rows[2].Replays})
	},
	"a pause stops even the claims of a relay that has not seen it": func(c *contract) {
		c.insert(given{name: "a"})
		c.setPaused(true)
		c.True(c.poll().Paused)
		c.Zero(c.peek(outboxdb.Request{Floors: []outboxdb.Floor{{}}}).Lanes)
		c.setPaused(false)
		c.False(c.poll().Paused)
		c.Equal("a", names(c.peek(outboxdb.Request{})))
	},
}

// contract is one clause's run on one side.
type contract struct {
	*require.Assertions
	side
	t      *testing.T
	ctx    context.Context
	passed []uint64 // for every poll and claim
}

func (c *contract) insert(rows ...given) { c.begin(rows...)() }

// poll starts from zero, except in the lanes whose floors are given.
func (c *contract) poll(floors ...outboxdb.Floor) *outboxdb.Poll {
	c.t.Helper()
	r := outboxdb.PollRequest{Floors: outboxdb.ZeroFloors(), Passed: c.passed, Writers: true}
	for _, floor := range floors {
		r.Floors[floor.Lane] = floor
	}
	poll, err := c.Poll(c.ctx, r)
	c.NoError(err)
	return poll
}

// claim fills what the request leaves out, so as to get all of lane 0.
func (c *contract) claim(r outboxdb.Request) *outboxdb.Claim {
	c.t.Helper()
	poll := c.poll()
	if r.Floors == nil {
		r.Floors = []outboxdb.Floor{poll.Lanes[0].Floor}
	}
	r.Epoch, r.Passed = cmp.Or(r.Epoch, poll.Epoch), c.passed
	r.Rows, r.Bytes, r.Timeout = cmp.Or(r.Rows, 100), cmp.Or(r.Bytes, 1000), cmp.Or(r.Timeout, time.Hour)
	if r.Cursors == nil {
		for _, floor := range r.Floors {
			r.Cursors = append(r.Cursors, outboxdb.Cursor{Lane: floor.Lane, First: floor.Seq, Last: math.MaxInt64, Rows: max(1, r.Rows/len(r.Floors))})
		}
	}
	if r.Retries == nil {
		r.Retries = []int{0}
	}
	claim, err := c.Claim(c.ctx, r)
	c.NoError(err)
	claim.Tx = &endsOnce{Tx: claim.Tx}
	c.t.Cleanup(func() { claim.End(context.Background()) })
	return claim
}

type endsOnce struct {
	outboxdb.Tx
	ended bool
}

func (e *endsOnce) End(ctx context.Context) {
	if !e.ended {
		e.ended = true
		e.Tx.End(ctx)
	}
}

// peek is a claim that ends at once.
func (c *contract) peek(r outboxdb.Request) *outboxdb.Claim {
	c.t.Helper()
	claim := c.claim(r)
	claim.End(c.ctx)
	return claim
}

func (c *contract) settle(claim *outboxdb.Claim, deleteSent bool, verdicts ...rules.Verdict) {
	c.t.Helper()
	c.NoError(claim.Settle(c.ctx, judged(claim, verdicts...), deleteSent))
	claim.End(c.ctx)
}

func judged(claim *outboxdb.Claim, verdicts ...rules.Verdict) *rules.Batch {
	return &rules.Batch{Rows: claim.Rows, Verdicts: verdicts}
}

// reopenedAt is for lane 0's first reopening. A floor from before it must come down, and claim nothing.
func (c *contract) reopenedAt(seq int64) {
	c.t.Helper()
	old := outboxdb.Floor{Seq: 9}
	assert.Equal(c.t, outboxdb.Floor{Seq: seq, Generation: 1}, c.poll(old).Lanes[0].Floor)
	assert.Zero(c.t, c.peek(outboxdb.Request{Floors: []outboxdb.Floor{old}}).Lanes)
}

func (c *contract) nextDue() time.Duration {
	c.t.Helper()
	wait, err := c.NextDue(c.ctx)
	c.NoError(err)
	return wait
}

func names(claim *outboxdb.Claim) string {
	var all []string
	for _, row := range claim.Rows {
		all = append(all, row.Topic)
	}
	return strings.Join(all, " ")
}
