package main

import (
	"context"
	"errors"
	"fmt"
)

// Few enough keys that each has latencies of its own.
const keysBesideHot = 200

// hotKey sends the same steady traffic twice, the second time while one more
// key has a backlog that outlasts it, and compares each key with itself.
func hotKey(count, perSecond, backlog int) contender {
	return contender{nameRelay, func(ctx context.Context, t *trial) error {
		writers, err := t.relayAndWriters(ctx)
		if err != nil {
			return err
		}
		if err := errors.Join(t.warmUp(ctx, writers), t.quiesce(ctx)); err != nil {
			return err
		}
		// With whole turns, the two passes start on the same key.
		steady := messages(max(1, count/keysBesideHot) * keysBesideHot).keyed(keysBesideHot)
		usual, err := t.latencies(ctx, writers, steady, perSecond)
		if err != nil {
			return err
		}

		w := messages(backlog).keyed(1)
		w.keyPrefix = "hot-"
		hot := t.expect(w)
		t.db.next += (keysBesideHot - backlog%keysBesideHot) % keysBesideHot
		if err := t.db.load(ctx, outboxRows, hot.workload, backlog); err != nil {
			return err
		}
		beside, err := t.latencies(ctx, writers, steady, perSecond)
		if err := errors.Join(err, t.stopRelays()); err != nil {
			return err
		}
		var sent int
		if err := t.db.scan(ctx, `SELECT count(*) FROM outbox.messages WHERE key = 'hot-0' AND status = 'sent'`, &sent); err != nil {
			return err
		}
		if sent == 0 || sent == backlog {
			return fmt.Errorf("the hot key was not busy throughout: %d of its %d messages were sent", sent, backlog)
		}
		t.ledger.shorten(hot, sent)

		t.sample[usualP99], t.sample[p99] = percentile(usual, 99), percentile(beside, 99)
		t.sample[slowdown] = percentile(slowdowns(usual, beside, keysBesideHot), 95)
		return nil
	}}
}

// slowdowns divides each key's second p99 by its first. The keys take turns.
func slowdowns(first, second []float64, keys int) (ratios []float64) {
	for key := range keys {
		var before, after []float64
		for i := key; i < len(first); i += keys {
			before, after = append(before, first[i]), append(after, second[i])
		}
		ratios = append(ratios, percentile(after, 99)/percentile(before, 99))
	}
	return ratios
}
