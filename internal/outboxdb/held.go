package outboxdb

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/outboxrelay/outbox-relay/internal/rules"
)

func firstOfKey(status string) string {
	return `coalesce((SELECT seq FROM outbox.messages
		WHERE destination = $1 AND status = '` + status + `' AND lane = k.lane AND key = k.key
		ORDER BY seq LIMIT 1), 0)`
}

var stuckSQL = `SELECT k.lane, k.key, ` + firstOfKey("retrying") + `, ` + firstOfKey("dead") + `, ` + firstOfKey("held") + `
	FROM unnest($2::smallint[], $3::text[]) k (lane, key)`

// queueStuck returns a map that is filled when the batch is sent.
func (q *Queue) queueStuck(b *pgx.Batch, keys []rules.Key) map[rules.Key]rules.Stuck {
	var (
		lanes []int
		names []string
		key   rules.Key
		stuck rules.Stuck
	)
	for _, k := range keys {
		lanes, names = append(lanes, k.Lane), append(names, k.Name)
	}
	found := make(map[rules.Key]rules.Stuck, len(keys))
	eachRow(b.Queue(stuckSQL, q.destination, lanes, names),
		[]any{&key.Lane, &key.Name, &stuck.Retrying, &stuck.Dead, &stuck.Held},
		func() { found[key] = stuck })
	return found
}

// keysOf returns the distinct keys of those rows that are in a bit set of lanes.
func keysOf(rows []rules.Row, lanes uint32) []rules.Key {
	var keys []rules.Key
	seen := map[rules.Key]bool{}
	for i := range rows {
		if key := (rules.Key{Lane: rows[i].Lane, Name: rows[i].Key}); rows[i].HasKey && lanes&(1<<key.Lane) != 0 && !seen[key] {
			seen[key] = true
			keys = append(keys, key)
		}
	}
	return keys
}

const freeSQL = `
	WITH chosen AS (
		SELECT first.id FROM unnest($2::smallint[], $3::text[], $4::int[]) k (lane, key, rows), LATERAL (
			SELECT id FROM outbox.messages
			WHERE destination = $1 AND status = 'held' AND lane = k.lane AND key = k.key
			ORDER BY seq LIMIT k.rows) first
	), opened AS (
		UPDATE outbox.messages SET status = 'pending'
		WHERE destination = $1 AND status || '' = 'held' AND id = ANY (ARRAY(SELECT id FROM chosen))
		RETURNING id, lane, seq, status = 'pending' AS took) `

var releaseSQL = freeSQL + statement("reopen")

const rescueSQL = freeSQL + `
	SELECT count(*) FILTER (WHERE took), ARRAY(SELECT id FROM chosen EXCEPT SELECT id FROM opened WHERE took) FROM opened`

func (q *Queue) releaseArgs(releases []rules.Release) []any {
	var lanes, rows []int
	var names []string
	for _, r := range releases {
		lanes, names, rows = append(lanes, r.Key.Lane), append(names, r.Key.Name), append(rows, r.Rows)
	}
	return []any{q.destination, lanes, names, rows}
}

// queueRelease needs the lanes locked. A row that it misses is left for Reopen, which reports it.
func (q *Queue) queueRelease(b *pgx.Batch, releases []rules.Release) {
	if len(releases) > 0 {
		b.Queue(releaseSQL, q.releaseArgs(releases)...)
	}
}

var heldKeysSQL = statement("held_keys")

// BeforeAllKeys is where HeldKeys starts.
var BeforeAllKeys = rules.Key{Lane: -1}

// HeldKeys returns, in order, the next keys that have held rows.
func (q *Queue) HeldKeys(ctx context.Context, after rules.Key, limit int) ([]rules.Key, map[rules.Key]rules.Stuck, error) {
	var keys []rules.Key
	err := q.transact(ctx, func(b *pgx.Batch) {
		var key rules.Key
		eachRow(b.Queue(heldKeysSQL, q.destination, after.Lane, after.Name, limit),
			[]any{&key.Lane, &key.Name, nil}, func() { keys = append(keys, key) })
	})
	if err != nil || len(keys) == 0 {
		return nil, nil, err
	}
	var stuck map[rules.Key]rules.Stuck
	err = q.transact(ctx, func(b *pgx.Batch) { stuck = q.queueStuck(b, keys) })
	return keys, stuck, err
}

// This searches from zero, so that it also covers rows that someone made
// pending by hand.
var reopenSQL = `
	WITH opened (lane, seq) AS (SELECT $2::smallint, coalesce((
		SELECT seq FROM outbox.messages WHERE destination = $1 AND lane = $2::smallint AND status = 'pending'
		ORDER BY seq LIMIT 1), 0)) ` + statement("reopen")

// Reopen waits for the lane, frees the given held rows of it, and lowers every
// relay's floor to the lane's first pending row.
func (q *Queue) Reopen(ctx context.Context, lane int, releases []rules.Release) error {
	var freed int
	var missed []pgtype.UUID
	err := q.transact(ctx, func(b *pgx.Batch) {
		q.waitForLane(b, q.destination, lane)
		oneRow(b.Queue(rescueSQL, q.releaseArgs(releases)...), &freed, &missed)
		b.Queue(reopenSQL, q.destination, lane)
	})
	if err != nil {
		return err
	}
	return q.checkMissed(ctx, missed, freed, `status || '' = 'held'`)
}
