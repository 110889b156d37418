package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/wait"
	"github.com/outboxrelay/outbox-relay/test/internal/audit"
)

const (
	// patience is how long a healed system may show no progress.
	patience = 2 * time.Minute
	// longestDrain bounds a healed system that keeps busy without finishing.
	longestDrain = 20 * time.Minute
)

// scenario is what one run does.
type scenario struct {
	binaries    string // the folder
	seed        uint64
	duration    time.Duration
	rate        int
	tenantCount int
	// onceFaults, unless zero, turns transactions on, leaves out all but the relays, and ends the run after so many faults.
	onceFaults      int
	tracks          [][]fault
	unsendableOneIn int
	// lostAfter is how long to wait for a missing effect once the outbox and
	// the broker are empty and the consumers idle.
	lostAfter time.Duration
	// expected means that violations are wanted, and need no evidence.
	expected bool
}

type run struct {
	*servers
	scenario
	name        string // of its database, and its queue or topic
	databaseURL string
	db          *pgxpool.Pool
	workspace   *testenv.Workspace

	clients  []*client
	writers  *writers
	operator *operator
	tenants  tenants
	history  history
}

func (s *servers) run(ctx context.Context, sc scenario) (_ *result, err error) {
	s.runs++
	r := &run{servers: s, scenario: sc, name: fmt.Sprint("orders", s.runs)}
	r.databaseURL = s.postgres.URL(r.name)
	if r.db, err = pgxpool.New(ctx, r.databaseURL+"&pool_max_conns=8"); err != nil {
		return nil, err
	}
	defer r.db.Close()
	if r.workspace, err = testenv.NewWorkspace("chaos"); err != nil {
		return nil, err
	}
	defer r.workspace.Close()
	defer r.tenants.close()
	if err := r.prepare(ctx); err != nil {
		return nil, err
	}

	verdict, err := r.play(ctx)
	if ctx.Err() == nil && (err != nil || (!verdict.passed() && !r.expected)) {
		r.keepEvidence(ctx)
	}
	return verdict, err
}

func (r *run) journal() string { return filepath.Join(r.workspace.Dir(), "deliveries.txt") }

// receivedName is that of the receivers' queue or consumer group.
func (r *run) receivedName() string { return r.name + "-received" }

func (r *run) createDatabase(ctx context.Context, relay string) error {
	if err := r.postgres.Exec(ctx, "postgres", "CREATE DATABASE "+r.name); err != nil {
		return err
	}
	for _, args := range [][]string{{"migrate"}, {"migrate", "--inbox"}} {
		cmd := exec.Command(relay, args...)
		cmd.Env = []string{"RELAY_DATABASE_URL=" + r.databaseURL}
		if err := execute(ctx, r.workspace, "migrate", cmd); err != nil {
			return err
		}
	}
	return r.postgres.Exec(ctx, r.name, createLedger+`;
		CREATE TABLE effects (turn bigint GENERATED ALWAYS AS IDENTITY, id text NOT NULL);
		CREATE TABLE workers_effects (turn bigint GENERATED ALWAYS AS IDENTITY, id text NOT NULL);
		SELECT inbox.configure('workers', retry_min => '100ms', retry_max => '2s')`)
}

func (r *run) prepare(ctx context.Context) (err error) {
	relay := filepath.Join(r.binaries, "relay")
	r.writers = newWriters(r.scenario, r.db, "outbox", r.name, &audit.Log{})
	r.operator = &operator{
		db: r.db, relay: relay, databaseURL: r.databaseURL, topic: r.name, workspace: r.workspace,
		retried: map[string]bool{}, discards: map[string]time.Time{}, replays: map[string]bool{},
	}
	if err := errors.Join(
		r.createDatabase(ctx, relay),
		r.cluster.addStream(ctx, r.name, r.name, r.receivedName()),
		os.WriteFile(r.journal(), nil, 0o600),
	); err != nil {
		return err
	}
	if err := r.prepareTenants(ctx); err != nil {
		return err
	}
	if r.clients = make([]*client, clients); r.onceFaults > 0 {
		r.clients = r.clients[:relays]
	}
	for i := range r.clients {
		if r.clients[i], err = r.newClient(i); err != nil {
			return err
		}
		if err := r.clients[i].Start(ctx); err != nil {
			return err
		}
	}
	return r.awaitReady(ctx)
}

func (r *run) awaitReady(ctx context.Context) error {
	for _, c := range r.clients {
		if c.readyURL == "" {
			continue
		}
		if err := await(ctx, c.ready); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) play(ctx context.Context) (*result, error) {
	background, dismiss := context.WithCancel(ctx)
	var attendants sync.WaitGroup
	defer attendants.Wait()
	defer dismiss()
	attendants.Go(func() { r.operator.work(background) })
	if r.onceFaults == 0 {
		attendants.Go(func() { r.watch(background) })
	}

	log.Printf("writing %d messages a second for up to %s", r.rate, r.duration)
	start := time.Now()
	end := start.Add(r.duration)
	group, playing := errgroup.WithContext(ctx)
	// What has begun by the end is finished.
	beginning, over := context.WithDeadline(playing, end)
	defer over()
	r.history.over, r.history.enough = over, r.onceFaults
	group.Go(func() error { r.writers.write(playing, beginning, start); return nil })
	group.Go(func() error { return r.churn(playing, end) })
	for _, track := range r.tracks {
		group.Go(func() error { return r.follow(playing, beginning, track) })
	}
	if err := errors.Join(group.Wait(), ctx.Err()); err != nil {
		return nil, err
	}

	log.Print("all is healed; waiting for the rest")
	healed := time.Now()
	drain, judge := r.drain, r.judge
	if r.onceFaults > 0 {
		drain, judge = r.drainOutbox, r.judgeOnce
	}
	failures := []error{drain(ctx)}
	log.Printf("done waiting after %s", time.Since(healed).Round(time.Second))
	// One working relay would drain the outbox and hide two that are wedged.
	failures = append(failures, r.awaitReady(ctx))
	dismiss()
	attendants.Wait()
	for _, c := range r.clients {
		failures = append(append(failures, c.Stop()), c.failures...)
	}
	return judge(ctx, errors.Join(failures...))
}

// watch tells the writers how far the slower of consumers and workers is, and now and then the user.
func (r *run) watch(ctx context.Context) {
	for round := 1; ctx.Err() == nil; round++ {
		_ = wait.For(ctx, time.Second)
		var turns int64
		if r.db.QueryRow(ctx, `SELECT least(c.last_value, w.last_value) FROM effects_turn_seq c, workers_effects_turn_seq w`).Scan(&turns) == nil {
			r.writers.consumed.Store(turns - r.tenants.committed.Load())
		}
		if round%60 == 0 {
			ofTenants := r.tenants.committed.Load()
			log.Printf("%d committed, about %d consumed", r.writers.committed.Load()+ofTenants, r.writers.consumed.Load()+ofTenants)
		}
	}
}

// progress is what is left to do, and what has been done.
type progress struct{ unsent, sent, backlog, waiting, effects, workersEffects int64 }

// drain only decides when to stop waiting. What is missing then is for the checker to say.
func (r *run) drain(ctx context.Context) error {
	var last progress
	for start, moved := time.Now(), time.Now(); ctx.Err() == nil; _ = wait.For(ctx, time.Second) {
		now, err := r.progress(ctx)
		changed := err == nil && now != last
		if changed {
			last, moved = now, time.Now()
		}
		still := time.Since(moved)
		if err == nil && !changed && now.unsent+now.backlog+now.waiting == 0 && (min(now.effects, now.workersEffects) >= now.sent || still > r.lostAfter) {
			return nil
		}
		if still > patience || time.Since(start) > longestDrain {
			return errors.Join(fmt.Errorf("the healed system did not finish: %+v", last), err)
		}
	}
	return ctx.Err()
}

func (r *run) progress(ctx context.Context) (p progress, err error) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	if err := r.db.QueryRow(ctx, `
		SELECT count(*) FILTER (WHERE status NOT IN ('sent', 'discarded')), count(*) FILTER (WHERE status = 'sent'),
		       (SELECT count(*) FROM inbox.parked WHERE consumer = 'workers'),
		       (SELECT count(*) FROM effects WHERE id NOT IN (SELECT unnest($1::text[]))),
		       (SELECT count(*) FROM workers_effects WHERE id NOT IN (SELECT unnest($1::text[])))
		FROM outbox.messages`, r.tenants.excused()).Scan(&p.unsent, &p.sent, &p.waiting, &p.effects, &p.workersEffects); err != nil {
		return p, err
	}
	for _, t := range r.tenants.all {
		if !t.dropped {
			if err := t.look(ctx); err != nil {
				return p, err
			}
			p.unsent += int64(len(t.unsent))
		}
		p.sent += t.sent
	}
	for _, reader := range []string{r.name, r.receivedName()} {
		backlog, err := r.cluster.backlog(ctx, r.name, reader)
		if err != nil {
			return p, err
		}
		p.backlog += backlog
	}
	return p, nil
}

// await repeats try until it succeeds, and returns its last error when patience is over.
func await(ctx context.Context, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		attempt, cancelAttempt := context.WithTimeout(ctx, 10*time.Second)
		err := try(attempt)
		cancelAttempt()
		if err == nil {
			return nil
		}
		if wait.For(ctx, 250*time.Millisecond) != nil {
			return err
		}
	}
}
