package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// Group is the messages that failed for one reason.
type Group struct {
	// Reason is the start of their last error, with long numbers written as N.
	// It is empty for messages that never failed.
	Reason  string           `json:"reason"`
	Count   outboxdb.Count   `json:"messages"`
	Oldest  time.Time        `json:"oldest"` // by Message.Time
	Newest  time.Time        `json:"newest"`
	Example outboxdb.Message `json:"example"`
}

const maxGroups = 100

// grouping gathers messages by reason, and drops the reasons past maxGroups.
type grouping map[string]*Group

func (gs grouping) add(m *outboxdb.Message) {
	g := gs[m.Reason]
	if g == nil {
		if len(gs) == maxGroups {
			return
		}
		g = &Group{Reason: m.Reason, Oldest: m.Time, Newest: m.Time, Example: *m}
		gs[m.Reason] = g
	}
	g.Count.N++
	if m.Time.Before(g.Oldest) {
		g.Oldest, g.Example = m.Time, *m
	}
	if m.Time.After(g.Newest) {
		g.Newest = m.Time
	}
}

func (gs grouping) largestFirst(sampled bool) []Group {
	groups := make([]Group, 0, len(gs))
	for _, g := range gs {
		g.Count.Capped = sampled
		groups = append(groups, *g)
	}
	slices.SortFunc(groups, func(x, y Group) int {
		return cmp.Or(cmp.Compare(y.Count.N, x.Count.N), cmp.Compare(x.Reason, y.Reason))
	})
	return groups
}

// DeadLetters groups up to 10,000 of a destination's dead messages by reason,
// and returns up to 100 groups, the largest first. An empty name means all
// destinations.
func (a *Admin) DeadLetters(ctx context.Context, destination string) ([]Group, error) {
	groups, sampled, seen := grouping{}, false, map[string]int{}
	dead := outboxdb.Filter{Destination: destination, Statuses: []string{"dead"}}
	err := a.EachUnfinished(ctx, dead, outboxdb.CountCap+1, func(m *outboxdb.Message) {
		if seen[m.Destination]++; seen[m.Destination] > outboxdb.CountCap {
			sampled = true
		} else {
			groups.add(m)
		}
	})
	return groups.largestFirst(sampled), err
}
