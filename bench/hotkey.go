package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	// Few enough keys that each has latencies of its own.
	keysBesideHot = 200
	// The hot key is topped up by this many whenever it has fewer waiting.
	hotStep = 500
	// hotRoom is the message numbers set aside for it, for each message of the others.
	hotRoom = 100
)

// hotKey sends the same steady traffic twice, the second time while one more
// key always has a backlog, and compares the two, as a whole and key by key.
func hotKey(count, perSecond int) contender {
	return contender{nameRelay, func(ctx context.Context, t *trial) error {
		writers, err := t.relaysAndWriters(ctx, 1)
		if err != nil {
			return err
		}
		if err := errors.Join(t.warmUp(ctx, writers), t.quiesce(ctx)); err != nil {
			return err
		}
		// With whole turns of the keys, the two passes start on the same one.
		steady := messages(max(1, count/keysBesideHot) * keysBesideHot).keyed(keysBesideHot)
		usual, err := t.latencies(ctx, writers, steady, perSecond)
		if err != nil {
			return err
		}

		w := messages(hotRoom * steady.count).keyed(1)
		w.keyPrefix = "hot-"
		topUp, err := t.feeder(ctx, t.expect(w))
		if err != nil {
			return err
		}
		if err := topUp(ctx); err != nil {
			return err
		}
		var beside []float64
		measured := make(chan struct{})
		err = together(ctx, func(ctx context.Context) (err error) {
			defer close(measured)
			beside, err = t.latencies(ctx, writers, steady, perSecond)
			return err
		}, func(ctx context.Context) error {
			for {
				select {
				case <-measured:
					return nil
				default:
				}
				if err := errors.Join(topUp(ctx), wait.For(ctx, watchInterval)); err != nil {
					return err
				}
			}
		})
		if err != nil {
			return err
		}
		t.sample[usualP99], t.sample[p99] = percentile(usual, 99), percentile(beside, 99)
		t.sample[slowdown] = t.sample[p99] / t.sample[usualP99]
		t.sample[keySlowdown] = percentile(slowdowns(usual, beside, keysBesideHot), 95)
		return nil
	}}
}

// feeder returns a call that tops up the account's backlog. The ledger expects only what was fed.
func (t *trial) feeder(ctx context.Context, a *account) (func(context.Context) error, error) {
	conn, err := t.connect(ctx)
	w, fed := a.workload, 0
	t.ledger.resize(a, 0)
	return func(ctx context.Context) error {
		waiting, fault := t.ledger.missing([]*account{a})
		switch {
		case fault != nil || waiting >= hotStep:
			return fault
		case fed > 0 && waiting == 0 || fed+hotStep > w.count:
			return fmt.Errorf("could not keep the hot key saturated after %d messages", fed)
		}
		var ids, bodies []string
		for n := w.first + fed; len(ids) < hotStep; n++ {
			ids, bodies = append(ids, idOf(n)), append(bodies, string(w.body(n)))
		}
		fed += hotStep
		t.ledger.resize(a, fed)
		_, err := conn.Exec(ctx, `
			INSERT INTO outbox.messages (id, topic, key, payload)
			SELECT id::uuid, $1, $2, body FROM unnest($3::text[], $4::text[]) AS m (id, body)`, topic, w.key(0), ids, bodies)
		return err
	}, err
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
