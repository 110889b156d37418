package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/test/internal/audit"
)

// result is the outcome of a run that reached its end.
type result struct {
	audit.RunVerdict
	faults, workersEffects int
	takeovers, recoveries  int    // with transactions; the latter found rows committed but unmarked
	tenants                string // their counts, if there were any
	// failure is what the checker cannot see: a stall, a crash, a relay that is not ready.
	failure error
}

func (r *result) passed() bool { return r.failure == nil && len(r.Violations) == 0 }

func (r *result) kinds() map[audit.Kind]int {
	counts := map[audit.Kind]int{}
	for _, violation := range r.Violations {
		counts[violation.Kind]++
	}
	return counts
}

func (r *result) String() string {
	line := fmt.Sprintf("%d committed, %d effects, %d behind receivers, %d discarded, %d replayed, %d written in pauses, %d faults, %d duplicates, %d violations",
		r.Committed, r.Effects, r.workersEffects, r.Parked, r.Replayed, r.Withheld, r.faults, r.Duplicates, len(r.Violations))
	line += r.tenants
	if r.failure != nil {
		first, _, _ := strings.Cut(r.failure.Error(), "\n")
		line += ", " + first
	}
	return line
}

// gather collects the evidence that does not come from consumers, and says how many commits in doubt had happened.
func (r *run) gather(ctx context.Context) (evidence audit.Run, tookEffect int, err error) {
	evidence = audit.Run{
		Log: r.writers.log, Unsendable: r.writers.unsendable, Discards: r.operator.discards,
		Replays: r.operator.replays, Pauses: r.operator.pauses,
		Faults: r.history.starts, DuplicatesPerFault: duplicatesPerFault,
	}
	if tookEffect, err = r.writers.settleDoubts(ctx); err != nil {
		return evidence, 0, err
	}
	var replayed []string
	err = r.db.QueryRow(ctx, `
		SELECT ARRAY(SELECT id::text FROM outbox.messages WHERE attempts > 0),
		       ARRAY(SELECT id::text FROM outbox.messages WHERE replays > 0),
		       (SELECT coalesce(json_object_agg(id, status), '{}') FROM outbox.messages WHERE status <> 'sent')`,
	).Scan(&evidence.Attempted, &replayed, &evidence.Statuses)
	for _, id := range replayed {
		if _, asked := evidence.Replays[id]; asked {
			evidence.Replays[id] = true
		}
	}
	// A retry clears the count.
	evidence.Attempted = slices.AppendSeq(evidence.Attempted, maps.Keys(r.operator.retried))
	return evidence, tookEffect, err
}

func (r *run) judge(ctx context.Context, failure error) (*result, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	evidence, tookEffect, err := r.gather(ctx)
	if err != nil {
		return nil, err
	}
	if evidence.Deliveries, err = readJournal(r.journal()); err != nil {
		return nil, err
	}
	var workersEffects []string
	if err := r.db.QueryRow(ctx, `SELECT ARRAY(SELECT id FROM effects ORDER BY turn), ARRAY(SELECT id FROM workers_effects ORDER BY turn)`).
		Scan(&evidence.Effects, &workersEffects); err != nil {
		return nil, err
	}
	v := &result{faults: len(r.history.lines), failure: failure}
	if err := r.judgeTenants(ctx, v, &evidence, &workersEffects); err != nil {
		return nil, err
	}
	ofTenants := v.Violations
	v.RunVerdict, v.workersEffects = audit.JudgeRun(evidence), len(workersEffects)
	v.Violations = slices.Concat(v.Violations, audit.JudgeEffects(evidence, workersEffects), ofTenants)
	if v.Effects == 0 {
		v.failure = errors.Join(v.failure, errors.New("no message had an effect, so the run shows nothing"))
	}
	// A shorter run may end before the operator has had both turns.
	if r.duration >= 2*time.Minute && (v.Replayed == 0 || v.Withheld == 0) {
		v.failure = errors.Join(v.failure, errors.New("no message was replayed, or none was written during a pause"))
	}

	if !r.expected {
		r.history.report(v.ByFault)
	}
	log.Printf("writers: %d messages committed, %d rolled back; %d commits got no answer, and %d of those had happened",
		v.Committed, v.RolledBack, len(r.writers.inDoubt), tookEffect)
	log.Printf("operator: %d dead messages retried, %d discarded; %d replayed; %d written during %d pauses",
		len(r.operator.retried), len(r.operator.discards), v.Replayed, v.Withheld, len(r.operator.pauses))
	log.Printf("faults: %d, with %d killed leaders replaced", v.faults, r.history.elections)
	log.Printf("consumers: %d effects, %d redeliveries, %d duplicates (at most %d after one fault, of %d allowed)",
		v.Effects, v.Redeliveries, v.Duplicates, v.MostDuplicates, duplicatesPerFault)
	for kind, count := range v.kinds() {
		log.Printf("violations: %d %s", count, kind)
	}
	if err := errors.Join(v.Err(), v.failure); err != nil && !r.expected {
		log.Print(err)
	}
	return v, nil
}

// readJournal reads what the consumers noted.
func readJournal(path string) ([]audit.Delivery, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var deliveries []audit.Delivery
	lines := bufio.NewScanner(file)
	for lines.Scan() {
		var d audit.Delivery
		var at int64
		var digest []byte
		if _, err := fmt.Sscanf(lines.Text(), "%d %t %q %q %q %x", &at, &d.Redelivered, &d.ID, &d.Key, &d.Replay, &digest); err != nil {
			return nil, fmt.Errorf("line %d of the consumers' journal: %w", len(deliveries)+1, err)
		}
		d.At = time.Unix(0, at)
		copy(d.Digest[:], digest)
		deliveries = append(deliveries, d)
	}
	return deliveries, lines.Err()
}

// keepEvidence copies what it can out of the folders that vanish with the run.
func (r *run) keepEvidence(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	dir, err := os.MkdirTemp("", "chaos-evidence-")
	if err != nil {
		log.Print("cannot keep the evidence: ", err)
		return
	}
	text := func(content string) func(io.Writer) error {
		return func(out io.Writer) error { _, err := io.WriteString(out, content); return err }
	}
	table := func(query string) func(io.Writer) error {
		return func(out io.Writer) error {
			conn, err := r.db.Acquire(ctx)
			if err != nil {
				return err
			}
			defer conn.Release()
			_, err = conn.Conn().PgConn().CopyTo(ctx, out, "COPY ("+query+") TO STDOUT (HEADER)")
			return err
		}
	}
	files := map[string]func(io.Writer) error{
		"faults.txt":   text(strings.Join(r.history.lines, "\n") + "\n"),
		"postgres.log": text(r.postgres.Log()),
		"writers.txt":  r.writers.log.Dump,
		"tenants.txt":  r.tenants.log.Dump,
		"dropped.txt":  text(strings.Join(r.tenants.excused(), "\n") + "\n"),
		"outbox.txt":   table(`SELECT seq, id, key, lane, status, created_at, sent_at, attempts, pushbacks, failures FROM outbox.messages ORDER BY seq`),
		"effects.txt":  table(`SELECT turn, id, claimed_at FROM effects LEFT JOIN inbox.claims ON message_id = id ORDER BY turn`),
		"workers.txt":  table(`SELECT turn, id FROM workers_effects ORDER BY turn`),
		"parked.txt":   table(`SELECT consumer, message_id, reason, error, attempts, parked_at FROM inbox.parked ORDER BY id`),
	}
	for node := range nodes {
		files[fmt.Sprintf("%s-%d.log", r.sink, node)] = text(r.cluster.log(node))
	}
	err = os.CopyFS(dir, os.DirFS(r.workspace.Dir()))
	for name, fill := range files {
		file, createErr := os.Create(filepath.Join(dir, name))
		if err = errors.Join(err, createErr); createErr == nil {
			err = errors.Join(err, fill(file), file.Close())
		}
	}
	log.Print("the evidence is in ", dir)
	if err != nil {
		log.Print("some is missing: ", err)
	}
}
