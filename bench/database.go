package main

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// outboxRows inserts from the rows of workload.rowsSQL, which are named m.
const outboxRows = `
	INSERT INTO outbox.messages (id, topic, key, payload)
	SELECT id, '` + topic + `', key, encode(body, 'escape') FROM m`

// rowsPerCommit is the size of the transactions that load a backlog.
const rowsPerCommit = 1000

type database struct {
	server *testenv.Postgres
	name   string
	next   int // the first message number that is still free
}

func (b *bench) createDatabase(ctx context.Context, template string) (*database, error) {
	b.databaseName++
	d := &database{server: b.postgres, name: fmt.Sprint("bench_", b.databaseName)}
	return d, b.postgres.Exec(ctx, "postgres", "CREATE DATABASE "+d.name+" STRATEGY file_copy TEMPLATE "+template)
}

// template returns a database with w as its backlog, to copy from.
func (t *trial) template(ctx context.Context, w workload) (*database, error) {
	if d := t.build.templates[w]; d != nil {
		return d, nil
	}
	d, err := t.createDatabase(ctx, t.build.empty.name)
	if err != nil {
		return nil, err
	}
	if err := d.load(ctx, outboxRows, d.number(w), rowsPerCommit); err != nil {
		return nil, err
	}
	t.build.templates[w] = d
	return d, d.exec(ctx, "VACUUM ANALYZE outbox.messages")
}

// number gives w the next free message numbers.
func (d *database) number(w workload) workload {
	w.first = d.next
	d.next = w.end()
	return w
}

func (d *database) url() string { return d.server.URL(d.name) }

func (d *database) drop(ctx context.Context) error {
	return d.server.Exec(ctx, "postgres", "DROP DATABASE "+d.name+" WITH (FORCE)")
}

func (d *database) connected(ctx context.Context, use func(*pgx.Conn) error) error {
	conn, err := pgx.Connect(ctx, d.url())
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()
	return use(conn)
}

// exec runs each statement in a transaction of its own.
func (d *database) exec(ctx context.Context, statements ...string) error {
	return d.connected(ctx, func(conn *pgx.Conn) error {
		for _, statement := range statements {
			if _, err := conn.Exec(ctx, statement); err != nil {
				return err
			}
		}
		return nil
	})
}

func (d *database) scan(ctx context.Context, query string, into ...any) error {
	return d.connected(ctx, func(conn *pgx.Conn) error { return conn.QueryRow(ctx, query).Scan(into...) })
}

// load makes w's rows inside the server. No clock times it.
func (d *database) load(ctx context.Context, insert string, w workload, perCommit int) error {
	return d.connected(ctx, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, fmt.Sprintf(`
			CREATE PROCEDURE pg_temp.load(pool bytea, low bigint, last bigint, step bigint) LANGUAGE plpgsql AS $$
			DECLARE
				high bigint;
			BEGIN
				WHILE low <= last LOOP
					high := least(low + step - 1, last);
					-- The last commit flushes the others.
					PERFORM set_config('synchronous_commit', (high = last)::text, true);
					WITH m AS (%s) %s;
					COMMIT;
					low := high + 1;
				END LOOP;
			END $$`, w.rowsSQL(), insert))
		if err == nil {
			_, err = conn.Exec(ctx, "CALL pg_temp.load($1, $2, $3, $4)", pool, w.first, w.end()-1, perCommit)
		}
		return err
	})
}
