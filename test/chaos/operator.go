package main

import (
	"context"
	"fmt"
	"log"
	"maps"
	"os/exec"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/wait"
	"github.com/outboxrelay/outbox-relay/test/internal/audit"
)

// operator deals with dead messages through the relay's commands. It first
// retries each as it is. When one dies again, it corrects a wrong topic and
// retries, and discards any other. When the schedule says so, it also replays
// and pauses.
type operator struct {
	db                        *pgxpool.Pool
	relay, databaseURL, topic string
	workspace                 *testenv.Workspace

	retried  map[string]bool
	discards map[string]time.Time
	replays  map[string]bool // by id, whether the command reported success
	pauses   []audit.Pause
}

func (o *operator) work(ctx context.Context) {
	for ; ctx.Err() == nil; _ = wait.For(ctx, time.Second) {
		// What an outage keeps from happening is left for the next round. If it
		// never happens, the run ends with messages stuck.
		_ = o.round(ctx)
	}
}

func (o *operator) round(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	rows, _ := o.db.Query(ctx, `
		SELECT id::text, headers IS NOT NULL FROM outbox.messages WHERE destination = 'default' AND status = 'dead' LIMIT 100`)
	var id string
	var oversized bool
	var retry, correct, discard []string
	if _, err := pgx.ForEachRow(rows, []any{&id, &oversized}, func() error {
		switch {
		case !o.retried[id]:
			o.retried[id], retry = true, append(retry, id)
		case oversized:
			discard = append(discard, id)
		default:
			retry, correct = append(retry, id), append(correct, id)
		}
		return nil
	}); err != nil {
		return err
	}
	if len(correct) > 0 {
		if _, err := o.db.Exec(ctx, `UPDATE outbox.messages SET topic = $1 WHERE id = ANY ($2::uuid[]) AND status = 'dead'`, o.topic, correct); err != nil {
			return err
		}
	}
	if err := o.command(ctx, retry, "retry"); err != nil {
		return err
	}
	for _, id := range discard {
		if _, asked := o.discards[id]; !asked {
			o.discards[id] = time.Now()
		}
	}
	return o.command(ctx, discard, "discard", "--reason", "too large")
}

// replay asks for the latest sent messages again, whose keys are likely to be busy.
func (o *operator) replay(ctx context.Context) error {
	var ids []string
	if err := await(ctx, func(ctx context.Context) error {
		return o.db.QueryRow(ctx, `
			SELECT ARRAY(SELECT id::text FROM outbox.messages WHERE status = 'sent' AND id::text <> ALL (coalesce($1::text[], '{}'))
			             ORDER BY seq DESC LIMIT 50)`, slices.Collect(maps.Keys(o.replays))).Scan(&ids)
	}); err != nil {
		return err
	}
	limited, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	// An outage can end the command half way. The table then tells how far it got.
	done := o.command(limited, ids, "replay") == nil
	for _, id := range ids {
		o.replays[id] = done
	}
	log.Printf("operator: replay of %d messages, finished: %t", len(ids), done)
	return nil
}

// pause repeats each command until it succeeds. The pause counts from that
// success until the first try to resume.
func (o *operator) pause(ctx context.Context, written *audit.Log, length time.Duration) error {
	if err := await(ctx, func(ctx context.Context) error { return o.run(ctx, "pause") }); err != nil {
		return err
	}
	log.Printf("operator: paused for %s", length)
	from := written.Len()
	if err := wait.For(ctx, length); err != nil {
		return err
	}
	o.pauses = append(o.pauses, audit.Pause{From: from, To: written.Len(), Until: time.Now()})
	return await(ctx, func(ctx context.Context) error { return o.run(ctx, "resume") })
}

func (o *operator) command(ctx context.Context, ids []string, args ...string) error {
	if len(ids) == 0 {
		return nil
	}
	return o.run(ctx, append(args, ids...)...)
}

func (o *operator) run(ctx context.Context, args ...string) error {
	cmd := exec.Command(o.relay, args...)
	cmd.Env = []string{"RELAY_DATABASE_URL=" + o.databaseURL}
	return execute(ctx, o.workspace, "operator", cmd)
}

// execute runs a command to its end, and leaves its output in the workspace.
func execute(ctx context.Context, workspace *testenv.Workspace, name string, cmd *exec.Cmd) error {
	process, err := workspace.Spawn(name, cmd)
	if err != nil {
		return err
	}
	if err := process.Wait(ctx); err != nil {
		_ = process.Kill()
		return fmt.Errorf("run %s: %w", cmd.Args[1], err)
	}
	return nil
}
