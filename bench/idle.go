package main

import (
	"context"
	"errors"
	"log"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// idle watches a relay that has nothing to send. Transaction ids and WAL belong
// to the whole server, so autovacuum is off meanwhile.
func idle(window time.Duration) contender {
	return contender{nameRelay, func(ctx context.Context, t *trial) error {
		if err := t.stopAutovacuum(ctx); err != nil {
			return err
		}
		if err := t.readyRelay(ctx); err != nil {
			return err
		}
		conn, err := t.connect(ctx)
		if err != nil {
			return err
		}
		if err := errors.Join(t.quiesce(ctx), wait.For(ctx, 2*time.Second)); err != nil {
			return err
		}

		const position = `SELECT pg_snapshot_xmax(pg_current_snapshot())::text::float8, pg_current_wal_insert_lsn()::text`
		var firstID, lastID float64
		var from, to string
		if err := conn.QueryRow(ctx, position).Scan(&firstID, &from); err != nil {
			return err
		}
		start := time.Now()
		before, beforeErr := t.usage()
		waitErr := wait.For(ctx, window)
		after, afterErr := t.usage()
		percent := 100 / time.Since(start).Seconds()
		if err := errors.Join(beforeErr, waitErr, afterErr, conn.QueryRow(ctx, position).Scan(&lastID, &to)); err != nil {
			return err
		}
		// Checkpoint records, and those for standbys, are the server's own.
		var records []string
		if err := errors.Join(t.db.exec(ctx, "CREATE EXTENSION pg_walinspect"), conn.QueryRow(ctx, `
			SELECT array_agg(concat_ws(' ', resource_manager, record_type, block_ref))
			FROM pg_get_wal_records_info($1::text::pg_lsn, pg_current_wal_flush_lsn())
			WHERE start_lsn < $2::text::pg_lsn AND resource_manager NOT IN ('XLOG', 'Standby')`, from, to).Scan(&records)); err != nil {
			return err
		}
		for _, record := range records[:min(len(records), 10)] {
			log.Print("written while idle: ", record)
		}
		t.sample[idleCPU], t.sample[idlePostgresCPU] = (after.own-before.own)*percent, (after.postgres-before.postgres)*percent
		t.sample[transactionIDs], t.sample[walRecords] = lastID-firstID, float64(len(records))
		t.sample[memory], err = peakMegabytes(t.watched())
		return err
	}}
}
