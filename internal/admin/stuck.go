package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
)

// Group is the messages that failed for one reason.
type Group struct {
	// Reason is the start of their last error, with long numbers written as N.
	// It is empty for messages that never failed.
	Reason  string    `json:"reason"`
	Count   Count     `json:"messages"`
	Oldest  time.Time `json:"oldest"` // by Message.Time
	Newest  time.Time `json:"newest"`
	Example Message   `json:"example"`
}

const maxGroups = 100

// grouping gathers messages by reason, and drops the reasons past maxGroups.
type grouping map[string]*Group

func (gs grouping) add(reason string, m *Message) {
	g := gs[reason]
	if g == nil {
		if len(gs) == maxGroups {
			return
		}
		g = &Group{Reason: reason, Oldest: m.Time, Newest: m.Time, Example: *m}
		gs[reason] = g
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
	destinations, err := a.destinationsOf(ctx, destination)
	if err != nil {
		return nil, err
	}
	groups, sampled := grouping{}, false
	err = a.transact(ctx, reading, func(b *pgx.Batch) {
		for _, name := range destinations {
			var (
				m      Message
				reason string
				n      int
			)
			sql := Filter{}.unfinishedSQL("dead", `ORDER BY lane LIMIT @limit`)
			eachRow(b.Queue(sql, pgx.NamedArgs{"destination": name, "limit": countCap + 1}), append(m.fields(), &reason), func() {
				if n++; n > countCap {
					sampled = true
				} else {
					groups.add(reason, &m)
				}
			})
		}
	})
	return groups.largestFirst(sampled), err
}

// BlockedKey is a key that has held messages.
type BlockedKey struct {
	Destination string    `json:"destination"`
	Key         string    `json:"key"`
	Held        Count     `json:"held"`
	Since       time.Time `json:"since"` // when the first held message was written
	// Blocker is the retrying or dead message that they wait for. It is nil once
	// that has gone, while the relays work through the held ones.
	Blocker *Message `json:"blocker"`
}

// The recursion hops from key to key, so a key costs the same however many
// rows it holds.
const heldKeysSQL = `
	WITH RECURSIVE held AS (
		(SELECT lane, key, seq, created_at FROM outbox.messages
		 WHERE destination = $1 AND status = 'held' AND key IS NOT NULL ORDER BY lane, key, seq LIMIT 1)
		UNION ALL
		SELECT next.* FROM held, LATERAL (
			SELECT lane, key, seq, created_at FROM outbox.messages
			WHERE destination = $1 AND status = 'held' AND (lane, key) > (held.lane, held.key) AND key IS NOT NULL
			ORDER BY lane, key, seq LIMIT 1) next
	)
	SELECT * FROM held LIMIT $2::int`

const heldCap = 1000

// BlockedKeys returns up to limit keys (0 means 50) that have held messages,
// the longest blocked first, and whether there are more. It chooses among 1,000
// keys of each destination. An empty name means all destinations.
func (a *Admin) BlockedKeys(ctx context.Context, destination string, limit int) (keys []BlockedKey, more bool, err error) {
	if limit < 0 || limit > maxPage {
		return nil, false, invalid("a page of %d is not possible: expected 1 to %d", limit, maxPage)
	}
	destinations, err := a.destinationsOf(ctx, destination)
	if err != nil {
		return nil, false, err
	}
	keys = []BlockedKey{}
	err = a.transact(ctx, reading, func(b *pgx.Batch) {
		for _, name := range destinations {
			k := BlockedKey{Destination: name}
			eachRow(b.Queue(heldKeysSQL, name, keyCap+1), []any{nil, &k.Key, nil, instant{&k.Since}}, func() { keys = append(keys, k) })
		}
	})
	if err != nil {
		return nil, false, err
	}
	slices.SortStableFunc(keys, func(x, y BlockedKey) int { return x.Since.Compare(y.Since) })
	if limit = cmp.Or(limit, defaultPage); len(keys) > limit {
		keys, more = keys[:limit], true
	}
	err = a.transact(ctx, reading, func(b *pgx.Batch) {
		for i := range keys {
			k := &keys[i]
			queueBlocker(b, k.Destination, k.Key, listStart.seq, &k.Blocker)
			queueHeld(b, k.Destination, k.Key, 0, &k.Held)
		}
	})
	return keys, more, err
}

func ofKey(status string) string {
	return ` FROM outbox.messages
		WHERE destination = @destination AND status = '` + status + `' AND lane = ` + keyLane + ` AND key = @key::text`
}

// queueBlocker finds the key's first retrying or dead message before a seq.
func queueBlocker(b *pgx.Batch, destination, key string, before int64, blocker **Message) {
	for _, status := range []string{"retrying", "dead"} {
		m := &Message{}
		eachRow(b.Queue(`SELECT `+messageColumns+ofKey(status)+` AND seq < @seq ORDER BY seq LIMIT 1`,
			pgx.NamedArgs{"destination": destination, "key": key, "seq": before}), m.fields(), func() {
			if *blocker == nil || m.Seq < (*blocker).Seq {
				*blocker = m
			}
		})
	}
}

// queueHeld counts the key's held messages after a seq.
func queueHeld(b *pgx.Batch, destination, key string, after int64, held *Count) {
	var n int64
	eachRow(b.Queue(`SELECT count(*) FROM (SELECT`+ofKey("held")+` AND seq > @seq ORDER BY seq LIMIT @limit) capped`,
		pgx.NamedArgs{"destination": destination, "key": key, "seq": after, "limit": heldCap + 1}),
		[]any{&n}, func() { *held = capped(n, heldCap) })
}
