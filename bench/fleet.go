package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// layout is a way to keep tenants, and the name of its contender.
type layout struct {
	name      string
	count     int
	databases bool // one for each tenant, instead of a schema
	apart     bool // a relay for each tenant
}

type tenant struct {
	*database
	schema string
	used   bool
}

// fleet is a layout's tenants. It has a server of its own, which runs only
// during its trials: autovacuum's rounds of 200 databases would count for the others.
type fleet struct {
	layout
	server  *testenv.Postgres
	home    *database // the one in the relay's URL
	tenants []*tenant
}

// useFleet gives the trial the layout's server, freshly started, with empty outboxes.
func (t *trial) useFleet(ctx context.Context, l layout) (f *fleet, err error) {
	if f = t.fleets[l]; f == nil {
		if f, err = t.newFleet(ctx, l); err != nil {
			return nil, err
		}
		t.fleets[l] = f
	}
	if err := f.server.Start(ctx); err != nil {
		return nil, err
	}
	t.onClose(func() { _ = f.server.Stop() }) // if it fails, so does the next start
	t.postgres, t.db, f.home.next = f.server, f.home, 0
	return f, f.each(ctx, func(ctx context.Context, conn func() (*pgx.Conn, error), i int) error {
		if !f.tenants[i].used {
			return nil
		}
		c, err := conn()
		if err == nil {
			_, err = c.Exec(ctx, "TRUNCATE "+f.tenants[i].schema+".messages")
		}
		f.tenants[i].used = err != nil
		return err
	})
}

func (b *bench) newFleet(ctx context.Context, l layout) (_ *fleet, err error) {
	start := time.Now()
	f := &fleet{layout: l}
	if f.server, err = testenv.StartPostgres(ctx, postgresSettings...); err != nil {
		return nil, err
	}
	b.onClose(f.server.Close)
	admin, app := &database{server: f.server, name: "postgres"}, &database{server: f.server, name: "app"}
	err = errors.Join(
		admin.exec(ctx, "ALTER SYSTEM SET fsync = off", "SELECT pg_reload_conf()", "CREATE DATABASE app"),
		app.exec(ctx, `CREATE TABLE orders (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY)`))

	f.home = app
	var schemas, copies []string
	for i := range l.count {
		name, one := fmt.Sprint("tenant_", i), &tenant{database: app, schema: "outbox"}
		if l.databases {
			f.home, one.database = admin, &database{server: f.server, name: name}
			copies = append(copies, "CREATE DATABASE "+name+" STRATEGY file_copy TEMPLATE app")
		} else if l.count > 1 {
			one.schema = name
		}
		f.tenants, schemas = append(f.tenants, one), append(schemas, one.schema)
	}
	migrate := func(d *database, schemas string, args ...string) error {
		cmd := exec.CommandContext(ctx, b.checkout.binary, append([]string{"migrate"}, args...)...)
		cmd.Env = []string{"RELAY_DATABASE_URL=" + d.url(), "RELAY_SCHEMA=" + schemas}
		return execute(cmd)
	}
	// In parts, since a variable has a greatest length.
	for part := range slices.Chunk(slices.Compact(schemas), 1000) {
		err = errors.Join(err, migrate(app, strings.Join(part, ",")))
	}
	err = errors.Join(err, app.exec(ctx, "VACUUM ANALYZE"), admin.exec(ctx, copies...))
	if l.databases && err == nil {
		err = f.each(ctx, func(_ context.Context, _ func() (*pgx.Conn, error), i int) error {
			return migrate(f.tenants[i].database, "outbox", "--id-namespace", f.tenants[i].name)
		})
	}
	err = errors.Join(err, admin.exec(ctx, "ALTER SYSTEM RESET fsync"), f.server.Stop())
	log.Printf("made %s, %d outboxes, in %.1f s", l.name, l.count, time.Since(start).Seconds())
	return f, err
}

// relays returns the settings of each process that serves the fleet.
func (f *fleet) relays() (all [][]string) {
	switch {
	case f.apart:
		for _, one := range f.tenants {
			all = append(all, []string{"RELAY_DATABASE_URL=" + one.url()})
		}
		return all
	case f.databases:
		return [][]string{{"RELAY_DATABASES=tenant_*"}}
	case f.count > 1:
		return [][]string{{"RELAY_SCHEMA=tenant_*"}}
	}
	return [][]string{nil}
}

// each visits the tenants, two at a time. conn connects to the tenant's database, unless the last one shares it.
func (f *fleet) each(ctx context.Context, visit func(ctx context.Context, conn func() (*pgx.Conn, error), i int) error) error {
	const atOnce = 2
	group, ctx := errgroup.WithContext(ctx)
	for first := range atOnce {
		group.Go(func() (err error) {
			var conn *pgx.Conn
			hangUp := func() {
				if conn != nil {
					_ = conn.Close(ctx)
				}
			}
			defer hangUp()
			for i := first; i < f.count && err == nil; i += atOnce {
				err = visit(ctx, func() (_ *pgx.Conn, err error) {
					if conn == nil || f.databases {
						hangUp()
						conn, err = pgx.Connect(ctx, f.tenants[i].url())
					}
					return conn, err
				}, i)
			}
			return err
		})
	}
	return group.Wait()
}

// deal loads w into the tenants, with each key in one.
func (f *fleet) deal(ctx context.Context, w workload) error {
	shares := w.split(f.count)
	return f.each(ctx, func(ctx context.Context, conn func() (*pgx.Conn, error), i int) error {
		c, err := conn()
		if err == nil {
			err = f.tenants[i].load(ctx, c, w, shares[i])
		}
		if err == nil && len(shares[i]) > 1 {
			_, err = c.Exec(ctx, "VACUUM ANALYZE "+f.tenants[i].schema+".messages")
		}
		return err
	})
}

// load copies some of w's messages in, with one statement.
func (one *tenant) load(ctx context.Context, conn *pgx.Conn, w workload, numbers []int) error {
	one.used = true
	rows, pipe := io.Pipe()
	defer rows.Close()
	go func() {
		out := bufio.NewWriterSize(pipe, 64<<10)
		for _, n := range numbers {
			fmt.Fprintf(out, "%s\t%s\t%s\t%s\n", idOf(n), topic, w.key(n), w.body(n))
		}
		pipe.CloseWithError(out.Flush())
	}()
	_, err := conn.PgConn().CopyFrom(ctx, rows, "COPY "+one.schema+".messages (id, topic, key, payload) FROM STDIN")
	return err
}

// writer commits a message for the topic that is aside.
func (one *tenant) writer(conn *pgx.Conn) writer {
	one.used = true
	insert := "INSERT INTO " + one.schema + ".messages (id, topic, key, payload) VALUES ($1, $2, $3, $4)"
	return func(ctx context.Context, w workload, n int) (time.Time, error) {
		_, err := conn.Exec(ctx, insert, idOf(n), asideTopic, w.key(n), string(w.body(n)))
		return time.Now(), err
	}
}
