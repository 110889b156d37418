package outboxdb

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
)

// BlockedKey is a key that has held messages.
type BlockedKey struct {
	Outbox      string    `json:"outbox,omitempty"` // in a list across several
	Destination string    `json:"destination"`
	Key         string    `json:"key"`
	Held        Count     `json:"held"`
	Since       time.Time `json:"since"` // when the first held message was written
	// Blocker is the retrying or dead message that they wait for. It is nil once
	// that has gone, while the relays work through the held ones.
	Blocker *Message `json:"blocker"`
}

const heldCap = 1000

// BlockedKeys returns up to limit keys (0 means 50) that have held messages, the
// longest blocked first, and how many there are in all. An empty name means all destinations.
func (s Store) BlockedKeys(ctx context.Context, destination string, limit int) (keys []BlockedKey, total int64, err error) {
	if limit, err = PageSize(limit); err != nil {
		return nil, 0, err
	}
	destinations, err := s.destinationsOf(ctx, destination)
	if err != nil {
		return nil, 0, err
	}
	keys = []BlockedKey{}
	for _, name := range destinations {
		oldest, n, err := s.oldestHeld(ctx, name, limit)
		if err != nil {
			return nil, 0, err
		}
		keys, total = append(keys, oldest...), total+n
	}
	slices.SortStableFunc(keys, func(x, y BlockedKey) int { return x.Since.Compare(y.Since) })
	keys = keys[:min(len(keys), limit)]
	err = s.read(ctx, func(b *pgx.Batch) {
		for i := range keys {
			k := &keys[i]
			queueBlocker(b, k.Destination, k.Key, listStart.seq, &k.Blocker, "retrying", "dead")
			queueHeld(b, k.Destination, k.Key, 0, &k.Held)
		}
	})
	return keys, total, err
}

// oldestHeld counts a destination's blocked keys, and returns some that include the limit oldest.
// Hopping from key to key suits a few keys with long queues, and reading every held row suits many keys.
func (s Store) oldestHeld(ctx context.Context, destination string, limit int) (keys []BlockedKey, total int64, err error) {
	k := BlockedKey{Destination: destination}
	keep := func() { keys = append(keys, k) }
	err = s.read(ctx, func(b *pgx.Batch) {
		eachRow(b.Queue(heldKeysSQL, destination, BeforeAllKeys.Lane, "", keyCap+1), []any{nil, &k.Key, instant{&k.Since}}, keep)
	})
	if err != nil || len(keys) <= keyCap {
		return keys, int64(len(keys)), err
	}
	keys = nil
	err = s.read(ctx, func(b *pgx.Batch) {
		b.Queue(roomToGroup)
		eachRow(b.Queue(`SELECT key, min(created_at), count(*) OVER () FROM outbox.messages
			WHERE destination = $1 AND status = 'held' AND key IS NOT NULL GROUP BY lane, key ORDER BY 2, min(seq) LIMIT $2::int`, destination, limit),
			[]any{&k.Key, instant{&k.Since}, &total}, keep)
	})
	return keys, total, err
}

func ofKey(status string) string {
	return ` FROM outbox.messages
		WHERE destination = @destination AND status = '` + status + `' AND lane = ` + keyLane + ` AND key = @key::text`
}

// queueBlocker finds the key's first message before a seq, in the first of the statuses that has one.
// Retrying goes before dead, because relays that skip dead messages still wait for retrying ones.
func queueBlocker(b *pgx.Batch, destination, key string, before int64, blocker **Message, statuses ...string) {
	for _, status := range statuses {
		m := &Message{}
		eachRow(b.Queue(`SELECT `+messageColumns+ofKey(status)+` AND seq < @seq ORDER BY seq LIMIT 1`,
			pgx.NamedArgs{"destination": destination, "key": key, "seq": before}), m.fields(), func() {
			if *blocker == nil {
				*blocker = m
			}
		})
	}
}

// queueHeld counts the key's held messages after a seq, up to the next retrying one, which holds the rest.
func queueHeld(b *pgx.Batch, destination, key string, after int64, held *Count) {
	var n int64
	eachRow(b.Queue(`SELECT count(*) FROM (SELECT`+ofKey("held")+` AND seq > @seq AND seq < coalesce(
		(SELECT seq`+ofKey("retrying")+` AND seq > @seq AND @seq > 0 ORDER BY seq LIMIT 1), 9223372036854775807) ORDER BY seq LIMIT @limit) capped`,
		pgx.NamedArgs{"destination": destination, "key": key, "seq": after, "limit": heldCap + 1}),
		[]any{&n}, func() { *held = capped(n, heldCap) })
}
