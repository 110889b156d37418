package main

import (
	"context"
	"errors"
	"fmt"
)

// sentRows inserts rows that were sent some days ago.
func sentRows(days int) string {
	return fmt.Sprintf(`
		INSERT INTO outbox.messages (id, topic, key, payload, status, attempts, created_at, sent_at)
		SELECT id, '%s', key, encode(body, 'escape'), 'sent', 1, at, at
		FROM m, LATERAL (SELECT current_date - interval '%d days' + n * interval '1 microsecond' AS at) sent`, topic, days)
}

// Building the indexes afterwards is several times faster than filling them.
const (
	dropIndexes = `
		CREATE TABLE dropped AS
		SELECT indexrelid::regclass::text AS name, pg_get_indexdef(indexrelid) AS definition
		FROM pg_index WHERE indrelid = 'outbox.messages'::regclass AND NOT indisunique;
		DO $$ BEGIN EXECUTE (SELECT 'DROP INDEX ' || string_agg(name, ', ') FROM dropped); END $$`
	rebuildIndexes = `
		SET maintenance_work_mem = '512MB';
		DO $$ BEGIN EXECUTE (SELECT string_agg(definition, '; ') FROM dropped); END $$`
)

// besideRetained drains w from a table of retained rows, while retention
// removes others that are past the default of seven days.
func besideRetained(w workload, retained int) contender {
	return contender{nameRetained, func(ctx context.Context, t *trial) (err error) {
		if t.db, err = t.retainedRows(ctx, retained); err != nil {
			return err
		}
		const countOverdue = `
			SELECT count(*) FROM outbox.messages
			WHERE destination = 'default' AND status = 'sent' AND coalesce(sent_at, closed_at, created_at) < now() - interval '7 days'`
		var left int
		if err := t.db.scan(ctx, countOverdue, &left); err != nil {
			return err
		}
		overdue := max(left, 3*w.count)
		if err := t.db.load(ctx, sentRows(9), t.db.number(messages(overdue-left)), rowsPerCommit); err != nil {
			return err
		}
		if err := t.db.load(ctx, outboxRows, t.expect(w).workload, rowsPerCommit); err != nil {
			return err
		}
		if err := t.db.exec(ctx, "VACUUM ANALYZE outbox.messages"); err != nil {
			return err
		}
		if err := t.drainWithRelays(ctx, w.count, 1); err != nil {
			return err
		}
		if err := t.db.scan(ctx, countOverdue, &left); err != nil {
			return err
		}
		if left == overdue {
			return errors.New("retention removed nothing during the drain")
		}
		t.sample[purged] = 100 * float64(overdue-left) / float64(overdue)
		return nil
	}}
}

// retainedRows is shared by the rounds, because a copy would take longer than they do.
func (b *bench) retainedRows(ctx context.Context, count int) (*database, error) {
	if b.retained != nil {
		return b.retained, nil
	}
	d, err := b.createDatabase(ctx, b.checkout.empty.name)
	if err != nil {
		return nil, err
	}
	if err := d.fillWithSentRows(ctx, count); err != nil {
		return nil, errors.Join(err, d.drop(context.WithoutCancel(ctx)))
	}
	b.retained = d
	return d, nil
}

func (d *database) fillWithSentRows(ctx context.Context, count int) error {
	if err := d.exec(ctx, dropIndexes); err != nil {
		return err
	}
	if err := d.load(ctx, sentRows(1), d.number(messages(count)), 100*rowsPerCommit); err != nil {
		return err
	}
	return d.exec(ctx, rebuildIndexes)
}
