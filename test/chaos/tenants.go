package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"maps"
	"math"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/wait"
	"github.com/outboxrelay/outbox-relay/test/internal/audit"
)

const (
	// The writers of so many fit within max_connections.
	mostTenants = 30
	// tenantConnections is each relay's budget.
	tenantConnections = 4
	// dropTries is how often an unhindered relay may stand in the way of one DROP DATABASE, which waits 5 s itself.
	dropTries = 3

	objectInUse, duplicateDatabase = "55006", "42P04"
)

// tenants are the outboxes beside the run's own. They share its stream and its inboxes.
type tenants struct {
	all       []*tenant
	log       audit.Log
	committed atomic.Int64 // roughly
}

// tenant is a schema of the run's database, or a database.
type tenant struct {
	*writers
	database, url string
	stop          func() // its writers
	dropped       bool

	// As of the last look.
	sent      int64
	unsent    map[string]string // statuses by id
	attempted []string
}

func (ts *tenants) close() {
	for _, t := range ts.all {
		t.db.Close()
	}
}

// excused returns the ids of the rows that were dropped unsent.
func (ts *tenants) excused() (ids []string) {
	for _, t := range ts.all {
		if t.dropped {
			ids = slices.AppendSeq(ids, maps.Keys(t.unsent))
		}
	}
	return ids
}

func (r *run) template() string { return "template_" + r.name }

func (r *run) migrate(ctx context.Context, database, schema string, args ...string) error {
	cmd := exec.Command(filepath.Join(r.binaries, "relay"), append([]string{"migrate"}, args...)...)
	cmd.Env = []string{"RELAY_DATABASE_URL=" + r.databaseURL, "RELAY_DATABASES=" + database, "RELAY_SCHEMA=" + schema}
	return execute(ctx, r.workspace, "migrate", cmd)
}

func (r *run) prepareTenants(ctx context.Context) (err error) {
	if r.tenantCount > 0 {
		err = errors.Join(r.postgres.Exec(ctx, "postgres", "CREATE DATABASE "+r.template()), r.migrate(ctx, r.template(), "outbox"))
	}
	for err == nil && len(r.tenants.all) < r.tenantCount {
		_, err = r.createTenant(ctx)
	}
	return err
}

// createTenant makes in turn a schema, a copy of the template, a schema and a new database.
// Each step can be repeated, since PostgreSQL may fail in its midst.
func (r *run) createTenant(ctx context.Context) (*tenant, error) {
	n := len(r.tenants.all)
	name := fmt.Sprint("tenant", n)
	database, schema, from := r.name+"_"+name, "outbox", "template0"
	var args []string
	if n%2 == 0 {
		database, schema = r.name, "outbox_"+name
	} else if n%4 == 1 {
		from, args = r.template(), []string{"--id-namespace", name} // a copy has the template's
	}
	if err := await(ctx, func(ctx context.Context) error {
		if database != r.name {
			if err := r.postgres.Exec(ctx, "postgres", "CREATE DATABASE "+database+" TEMPLATE "+from); err != nil && !hasCode(err, duplicateDatabase) {
				return err
			}
		}
		return errors.Join(r.postgres.Exec(ctx, database, createLedger), r.migrate(ctx, database, schema, args...))
	}); err != nil {
		return nil, fmt.Errorf("create %s: %w", name, err)
	}
	t := &tenant{database: database, url: r.postgres.URL(database)}
	db, err := pgxpool.New(context.WithoutCancel(ctx), fmt.Sprint(t.url, "&pool_max_conns=", steadyWriters+lateWriters))
	if err != nil {
		return nil, err
	}
	t.writers = newWriters(r.scenario, db, schema, r.name, &r.tenants.log)
	t.tenant, t.rate, t.unsendableOneIn = name, max(1, r.rate/r.tenantCount), math.MaxInt
	t.transactions.Store(int64(n+1) << 32) // schemas share a ledger
	r.tenants.all = append(r.tenants.all, t)
	log.Printf("tenants: created %s/%s", database, schema)
	return t, nil
}

// startWriting returns once the tenant has a message. It then writes in bursts, and so also falls quiet and wakes.
func (r *run) startWriting(ctx context.Context, t *tenant, random *rand.Rand) error {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	t.stop = func() { cancel(); running.Wait() }
	err := await(ctx, func(ctx context.Context) error {
		if t.transact(ctx, random, t.mixture(random), 0); t.committed.Load() == 0 {
			return fmt.Errorf("%s could commit nothing", t.tenant)
		}
		return nil
	})
	own := rand.New(rand.NewPCG(r.seed, random.Uint64()))
	spell := func() time.Duration { return time.Duration(own.IntN(8000)) * time.Millisecond }
	running.Go(func() {
		for ; ctx.Err() == nil; _ = wait.For(ctx, spell()) {
			if r.writers.farAhead() {
				continue
			}
			before, now := t.committed.Load(), time.Now()
			t.seed = own.Uint64()
			t.consumed.Store(before)
			beginning, over := context.WithTimeout(ctx, spell())
			t.write(ctx, beginning, now.Add(-time.Duration(before)*time.Second/time.Duration(t.rate)))
			over()
			r.tenants.committed.Add(t.committed.Load() - before)
		}
	})
	return err
}

// churn replaces tenants until the end, and beyond it until it has replaced a schema and a database.
func (r *run) churn(ctx context.Context, end time.Time) error {
	random := rand.New(rand.NewPCG(r.seed, 5))
	for _, t := range r.tenants.all {
		err := r.startWriting(ctx, t, random)
		defer t.stop()
		if err != nil {
			return err
		}
	}
	for turn := 0; r.tenantCount > 0 && (turn < 2 || time.Now().Before(end)); turn++ {
		if err := wait.For(ctx, time.Duration(500+random.IntN(3000))*time.Millisecond); err != nil {
			return err
		}
		t, err := r.createTenant(ctx)
		if err != nil {
			return err
		}
		err = r.startWriting(ctx, t, random)
		defer t.stop()
		alike := slices.DeleteFunc(slices.Clone(r.tenants.all), func(old *tenant) bool {
			return old == t || old.dropped || (old.database == r.name) != (t.database == r.name)
		})
		if err := errors.Join(err, r.dropTenant(ctx, alike[random.IntN(len(alike))])); err != nil {
			return err
		}
	}
	return nil
}

// dropTenant first waits until the tenant has been served, or the drop would excuse all its rows.
func (r *run) dropTenant(ctx context.Context, t *tenant) error {
	if err := await(ctx, func(ctx context.Context) error { return errors.Join(t.look(ctx), t.served()) }); err != nil {
		return err
	}
	t.stop()
	if err := await(ctx, t.settle); err != nil {
		return err
	}
	t.db.Close()

	where, drop := "postgres", "DROP DATABASE IF EXISTS "+t.database
	if t.database == r.name {
		where, drop = r.name, "DROP SCHEMA IF EXISTS "+t.schema+" CASCADE"
	}
	start, tries, refusals := time.Now(), 0, 0
	var refused error
	err := await(ctx, func(ctx context.Context) error {
		// It fails if a try that got no answer has worked, and the last look then stands.
		if tries++; tries > 1 {
			_ = t.look(ctx)
		}
		before := r.history.hindrances.Load()
		err := r.postgres.Exec(ctx, where, drop)
		if hasCode(err, objectInUse) && r.history.hindering.Load() == 0 && r.history.hindrances.Load() == before {
			if refusals++; refusals == dropTries {
				refused = fmt.Errorf("refused %d times while no relay was frozen or cut off: %w", refusals, err)
				return nil
			}
		}
		return err
	})
	if err := errors.Join(err, refused); err != nil {
		return fmt.Errorf("%s: %w", drop, err)
	}
	t.dropped = true
	log.Printf("tenants: dropped %s/%s with %d rows unsent, at try %d, after %s", t.database, t.schema, len(t.unsent), tries, time.Since(start).Round(time.Millisecond))
	return nil
}

func hasCode(err error, code string) bool {
	var failure *pgconn.PgError
	return errors.As(err, &failure) && failure.Code == code
}

func (t *tenant) served() error {
	if t.sent == 0 {
		return fmt.Errorf("%s was never served", t.tenant)
	}
	return nil
}

// look keeps no connection, which would stand in the way of a drop.
func (t *tenant) look(ctx context.Context) error {
	conn, err := pgx.Connect(ctx, t.url)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()
	var sent int64
	var unsent map[string]string
	var attempted []string
	if err := conn.QueryRow(ctx, `
		SELECT count(*) FILTER (WHERE status = 'sent'), coalesce(json_object_agg(id, status) FILTER (WHERE status <> 'sent'), '{}'),
		       array_agg(id::text) FILTER (WHERE attempts > 0)
		FROM `+t.schema+`.messages`).Scan(&sent, &unsent, &attempted); err != nil {
		return err
	}
	t.sent, t.unsent, t.attempted = sent, unsent, attempted
	return nil
}

// settle takes the last evidence from a tenant whose writers have stopped.
func (t *tenant) settle(ctx context.Context) error {
	// A commit that got no answer may still be under way, and holds a lock that this waits for.
	if _, err := t.db.Exec(ctx, `DO $$ BEGIN LOCK `+t.schema+`.messages IN SHARE MODE; END $$`); err != nil {
		return err
	}
	_, err := t.settleDoubts(ctx)
	return errors.Join(err, t.look(ctx))
}

// judgeTenants takes the tenants' deliveries and effects out of the run's evidence, and audits them.
// They have a log of their own because the operator's pauses are not theirs.
func (r *run) judgeTenants(ctx context.Context, v *result, rest *audit.Run, workersEffects *[]string) error {
	if r.tenantCount == 0 {
		return nil
	}
	evidence := audit.Run{Log: &r.tenants.log, Statuses: map[string]string{}, Faults: rest.Faults, DuplicatesPerFault: rest.DuplicatesPerFault}
	dropped := 0
	for _, t := range r.tenants.all {
		if t.dropped {
			dropped++
		} else if err := t.settle(ctx); err != nil {
			return err
		}
		maps.Copy(evidence.Statuses, t.unsent)
		evidence.Attempted = append(evidence.Attempted, t.attempted...)
		v.failure = errors.Join(v.failure, t.served())
	}
	excused := r.tenants.excused()
	for _, id := range excused {
		evidence.Statuses[id] = audit.Dropped
	}
	created, ids := len(r.tenants.all)-r.tenantCount, r.tenants.log.IDs()
	if created == 0 || dropped == 0 {
		v.failure = errors.Join(v.failure, errors.New("no tenant was created, or none was dropped"))
	}
	if shared := r.tenants.log.Len() - len(ids); shared > 0 {
		v.failure = errors.Join(v.failure, fmt.Errorf("%d messages got an id that another tenant had derived", shared))
	}

	isTheirs := func(id string) bool { return ids[id] > 0 }
	evidence.Deliveries = extract(&rest.Deliveries, func(d audit.Delivery) bool { return isTheirs(d.ID) })
	evidence.Effects = extract(&rest.Effects, isTheirs)
	verdict := audit.JudgeRun(evidence)
	v.Violations = append(verdict.Violations, audit.JudgeEffects(evidence, extract(workersEffects, isTheirs))...)
	v.tenants = fmt.Sprintf("; tenants: %d created, %d dropped, %d committed, %d effects, %d dropped unsent of which %d never arrived, %d duplicates",
		created, dropped, verdict.Committed, verdict.Effects, len(excused), verdict.Parked, verdict.Duplicates)
	return nil
}

// extract moves the items that match out of a list.
func extract[T any](list *[]T, matches func(T) bool) (taken []T) {
	*list = slices.DeleteFunc(*list, func(item T) bool {
		if matches(item) {
			taken = append(taken, item)
		}
		return matches(item)
	})
	return taken
}
