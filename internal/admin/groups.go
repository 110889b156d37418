package admin

import (
	"cmp"
	"hash/maphash"
	"maps"
	"slices"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// Group is the messages that failed for one reason.
type Group = outboxdb.Group

const maxGroups = 100

// grouping gathers a plan's messages by reason. It works on the very rows that
// the plan takes, so its counts add up to the plan's.
type grouping struct {
	seed     maphash.Seed
	byReason map[string]*Group
	byError  map[uint64]*Group // by a hash, since errors can be long
	// Past mostKept reasons, a new one has a count and nothing else.
	unkept map[uint64]int64
}

// mostKept bounds a preview's memory, as each group holds a message.
const mostKept = 100_000

func newGrouping() *grouping {
	return &grouping{maphash.MakeSeed(), map[string]*Group{}, map[uint64]*Group{}, map[uint64]int64{}}
}

func (gs *grouping) add(m *outboxdb.Message) {
	exact := maphash.String(gs.seed, m.LastError)
	g := gs.byError[exact]
	if g == nil {
		reason := outboxdb.ReasonOf(m.LastError)
		if g = gs.byReason[reason]; g == nil && len(gs.byReason) == mostKept {
			gs.unkept[maphash.String(gs.seed, reason)]++
			return
		} else if g == nil {
			g = &Group{Reason: reason, Oldest: m.Time, Newest: m.Time, Example: *m}
			gs.byReason[reason] = g
		}
		g.Errors++
		gs.byError[exact] = g
	}
	g.Count.N++
	if m.Time.Before(g.Oldest) {
		g.Oldest, g.Example = m.Time, *m
	}
	if m.Time.After(g.Newest) {
		g.Newest = m.Time
	}
}

// largest returns the first maxGroups, and counts the rest.
func (gs *grouping) largest() (groups []Group, rest outboxdb.Tally) {
	groups = []Group{}
	for i, g := range slices.SortedFunc(maps.Values(gs.byReason), func(x, y *Group) int {
		return cmp.Or(cmp.Compare(y.Count.N, x.Count.N), cmp.Compare(x.Example.Seq, y.Example.Seq))
	}) {
		if i < maxGroups {
			groups = append(groups, *g)
		} else {
			rest.Groups, rest.Messages = rest.Groups+1, rest.Messages+g.Count.N
		}
	}
	for _, n := range gs.unkept {
		rest.Groups, rest.Messages = rest.Groups+1, rest.Messages+n
	}
	return groups, rest
}
