package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// The cost scenario's load, and a retention that deletes every row within the trial.
const (
	costRate       = 1000
	shortRetention = "RELAY_RETENTION=1s"
)

// noOutbox is the same transactions with the order alone.
func noOutbox(count int) contender {
	return contender{nameNoOutbox, func(ctx context.Context, t *trial) error {
		if err := t.copyDatabase(ctx, t.build.empty); err != nil {
			return err
		}
		var writers []writer
		for range writerCount {
			conn, err := t.connect(ctx)
			if err != nil {
				return err
			}
			writers = append(writers, func(ctx context.Context, w workload, n int) (time.Time, error) {
				_, err := conn.Exec(ctx, insertOrder, n, w.key(n))
				return time.Now(), err
			})
		}
		if _, err := write(ctx, writers, t.db.number(messages(8*writerCount)), 0); err != nil {
			return err
		}
		return t.steadyCost(ctx, count, func() error {
			_, err := write(ctx, writers, t.db.number(messages(count)), costRate)
			return err
		}, func(context.Context) (float64, error) { return 0, nil })
	}}
}

func relayCost(name string, count, relays int) contender {
	return contender{name, func(ctx context.Context, t *trial) error {
		writers, err := t.relaysAndWriters(ctx, relays, shortRetention)
		if err != nil {
			return err
		}
		conn, err := t.connect(ctx)
		if err := errors.Join(err, t.warmUp(ctx, writers)); err != nil {
			return err
		}
		return t.steadyCost(ctx, count, func() error {
			if err := t.sampleLatency(ctx, writers, messages(count), costRate); err != nil {
				return err
			}
			return awaitNone(ctx, conn, "true")
		}, t.vacuumOutbox)
	}}
}

func debeziumCost(count int) contender {
	return withDebeziumPaused(nameDebezium, func(ctx context.Context, t *trial) error {
		writers, err := t.outboxWriters(ctx, withDebezium)
		if err := errors.Join(err, t.debezium.Resume(ctx)); err != nil {
			return err
		}
		if err := t.warmUp(ctx, writers); err != nil {
			return err
		}
		err = t.steadyCost(ctx, count, func() error { return t.sampleLatency(ctx, writers, messages(count), costRate) }, t.cleanDebezium)
		delete(t.sample, memory) // its peak is from the backlogs that warmed it up
		return err
	}, debeziumNoLinger)
}

// steadyCost samples Postgres's CPU for the work and for the cleaning after it,
// as a share of the time in which count messages are written.
func (t *trial) steadyCost(ctx context.Context, count int, work func() error, clean func(context.Context) (float64, error)) error {
	// It would visit the other contenders' databases too.
	if err := t.stopAutovacuum(ctx); err != nil {
		return err
	}
	if err := t.costed(ctx, count, func() (usage, error) {
		before, err := t.usage()
		return before, errors.Join(err, work())
	}); err != nil {
		return err
	}
	err := t.addCleaning(ctx, count, clean)
	t.sample[corePoints] = t.sample[wholeCPU] * costRate / 1e4
	delete(t.sample, postgresCPU) // a relay's has its deletes in it, and Debezium's does not
	return err
}

// subtractNoOutbox gives each of a round's contenders what it adds to the orders alone.
func subtractNoOutbox(round map[string]sample) {
	for name, s := range round {
		if none, ran := round[nameNoOutbox]; ran && name != nameNoOutbox {
			s[addedPoints] = s[corePoints] - none[corePoints]
		}
	}
}

// addCleaning adds to Postgres's CPU for each message the seconds that clean returns.
func (t *trial) addCleaning(ctx context.Context, count int, clean func(context.Context) (float64, error)) error {
	seconds, err := clean(ctx)
	t.sample[wholeCPU] = t.sample[postgresCPU] + seconds*1e6/float64(count)
	return err
}

// postgresSeconds returns the CPU time of the whole server during some work.
func (t *trial) postgresSeconds(ctx context.Context, work func(*pgx.Conn) error) (seconds float64, err error) {
	err = t.db.connected(ctx, func(conn *pgx.Conn) error {
		before, beforeErr := t.usage()
		workErr := work(conn)
		after, afterErr := t.usage()
		seconds = after.postgres - before.postgres
		return errors.Join(beforeErr, workErr, afterErr)
	})
	return seconds, err
}

// cleanOutbox has a relay's retention delete the sent rows, and vacuums them.
func (t *trial) cleanOutbox(ctx context.Context) (float64, error) {
	deleting, err := t.postgresSeconds(ctx, func(conn *pgx.Conn) error {
		var left bool
		if err := conn.QueryRow(ctx, `SELECT EXISTS (SELECT FROM outbox.messages)`).Scan(&left); err != nil || !left {
			return err
		}
		if _, err := t.startRelay("RELAY_RETENTION=1ms"); err != nil {
			return err
		}
		return awaitNone(ctx, conn, "true")
	})
	if err != nil {
		return 0, err
	}
	vacuuming, err := t.vacuumOutbox(ctx)
	return deleting + vacuuming, err
}

// vacuumOutbox first stops the relays, whose snapshots could keep rows from it.
func (t *trial) vacuumOutbox(ctx context.Context) (seconds float64, err error) {
	if err := t.stopRelays(); err != nil {
		return 0, err
	}
	err = t.db.connected(ctx, func(conn *pgx.Conn) error {
		backend := int(conn.PgConn().PID())
		before := cpuClock(backend)
		_, err := conn.Exec(ctx, "VACUUM (PARALLEL 0) outbox.messages") // in one process, as autovacuum works
		seconds = (cpuClock(backend) - before).Seconds()
		return err
	})
	return seconds, err
}

// cleanByHand empties a peer's table in the cheapest way that keeps writers
// going, and waits until Debezium's connection, if there is one, has read past that.
func (t *trial) cleanByHand(ctx context.Context, table string) (float64, error) {
	return t.postgresSeconds(ctx, func(conn *pgx.Conn) error {
		_, deleteErr := conn.Exec(ctx, "DELETE FROM "+table)
		_, vacuumErr := conn.Exec(ctx, "VACUUM (TRUNCATE false) "+table)
		if err := errors.Join(deleteErr, vacuumErr); err != nil {
			return err
		}
		return awaitTrue(ctx, conn, `SELECT NOT EXISTS (SELECT FROM pg_stat_replication WHERE sent_lsn < pg_current_wal_flush_lsn())`)
	})
}

// awaitNone returns when no row of the outbox meets the condition.
func awaitNone(ctx context.Context, conn *pgx.Conn, condition string) error {
	return awaitTrue(ctx, conn, `SELECT NOT EXISTS (SELECT FROM outbox.messages WHERE `+condition+`)`)
}

// awaitTrue asks seldom, because asking costs Postgres too.
func awaitTrue(ctx context.Context, conn *pgx.Conn, query string) error {
	for {
		var holds bool
		if err := conn.QueryRow(ctx, query).Scan(&holds); err != nil || holds {
			return err
		}
		if err := wait.For(ctx, 400*time.Millisecond); err != nil {
			return fmt.Errorf("wait for %s: %w", query, err)
		}
	}
}
