package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// plainTable is the outbox that an application would write for itself.
const plainTable = `
	CREATE TABLE plain_outbox (
		id uuid PRIMARY KEY DEFAULT gen_random_uuid(), topic text NOT NULL, key text, payload text,
		created_at timestamptz NOT NULL DEFAULT now())`

// Callgrind writes out its count whenever a backend calls this function.
const marker = "pg_backend_pid"

// The inserts that fill the caches, and the two runs whose counts are compared.
const warmInserts, fewInserts, manyInserts = 20, 20, 220

var insertModes = []struct {
	mode               pgx.QueryExecMode
	instructions, time metric
}{
	{pgx.QueryExecModeCacheStatement, preparedCount, preparedCPU},
	{pgx.QueryExecModeExec, unpreparedCount, unpreparedCPU},
}

// insertCost samples what one row, in a transaction of its own, costs the writer's backend. No relay runs.
func insertCost(name, table string, timed int) contender {
	statement := `INSERT INTO ` + table + ` (topic, key, payload) VALUES ($1, $2, $3)`
	return contender{name, func(ctx context.Context, t *trial) error {
		if err := t.timeInserts(ctx, statement, timed); err != nil {
			return err
		}
		return t.countInserts(ctx, statement)
	}}
}

func insertRows(ctx context.Context, conn *pgx.Conn, mode pgx.QueryExecMode, statement string, count int) error {
	w := messages(count)
	for n := range count {
		if _, err := conn.Exec(ctx, statement, mode, topic, w.key(n), string(w.body(n))); err != nil {
			return err
		}
	}
	return nil
}

func (t *trial) timeInserts(ctx context.Context, statement string, count int) error {
	if err := t.copyDatabase(ctx, t.build.empty); err != nil {
		return err
	}
	return t.db.connected(ctx, func(conn *pgx.Conn) error {
		// The flush belongs to the writer's transaction, with or without the row.
		if _, err := conn.Exec(ctx, "SET synchronous_commit = off"); err != nil {
			return err
		}
		backend := int(conn.PgConn().PID())
		for _, m := range insertModes {
			if err := insertRows(ctx, conn, m.mode, statement, warmInserts); err != nil {
				return err
			}
			before := cpuClock(backend)
			if err := insertRows(ctx, conn, m.mode, statement, count); err != nil {
				return err
			}
			t.sample[m.time] = (cpuClock(backend) - before).Seconds() * 1e6 / float64(count)
		}
		return nil
	})
}

// countInserts takes the difference between two runs, so that what surrounds a run cancels out.
func (t *trial) countInserts(ctx context.Context, statement string) error {
	d, err := t.countedDatabase(ctx)
	if err != nil {
		return err
	}
	return d.connected(ctx, func(conn *pgx.Conn) error {
		dumps := 0
		for _, m := range insertModes {
			counts := make([]float64, 3)
			for i, rows := range []int{warmInserts, fewInserts, manyInserts} {
				if err := insertRows(ctx, conn, m.mode, statement, rows); err != nil {
					return err
				}
				if _, err := conn.Exec(ctx, "SELECT "+marker+"()"); err != nil {
					return err
				}
				dumps++
				if counts[i], err = readCount(filepath.Join(d.server.Dir(), fmt.Sprintf("callgrind.out.%d.%d", conn.PgConn().PID(), dumps))); err != nil {
					return err
				}
			}
			t.sample[m.instructions] = (counts[2] - counts[1]) / (manyInserts - fewInserts)
		}
		return nil
	})
}

// countedDatabase has the trial's schema, on a server that runs under valgrind.
func (t *trial) countedDatabase(ctx context.Context) (_ *database, err error) {
	if t.counted == nil {
		server, err := testenv.StartPostgres(ctx, "fsync=off", "autovacuum=off", "checkpoint_timeout=1h")
		if err != nil {
			return nil, err
		}
		t.bench.onClose(server.Close)
		if err := server.RestartUnderValgrind(ctx, "--tool=callgrind", "--dump-before="+marker); err != nil {
			server.Close()
			return nil, fmt.Errorf("counting instructions needs valgrind; -skip '^insert/' goes without: %w", err)
		}
		t.counted = server
	}
	if t.build.counted == nil {
		t.databaseName++
		d := &database{server: t.counted, name: fmt.Sprint("counted_", t.databaseName)}
		if err := t.counted.Exec(ctx, "postgres", "CREATE DATABASE "+d.name+" STRATEGY file_copy"); err != nil {
			return nil, err
		}
		if err := errors.Join(t.build.migrate(ctx, d), d.exec(ctx, plainTable)); err != nil {
			return nil, err
		}
		t.build.counted = d
	}
	return t.build.counted, nil
}

var callgrindTotal = regexp.MustCompile(`(?m)^totals: (\d+)`)

// readCount returns the instructions in one of callgrind's dumps.
func readCount(path string) (float64, error) {
	dump, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	match := callgrindTotal.FindSubmatch(dump)
	if match == nil {
		return 0, fmt.Errorf("%s has no total", path)
	}
	return strconv.ParseFloat(string(match[1]), 64)
}
