package main

import (
	"context"
	"fmt"
	"os/exec"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// operator deals with dead messages through the relay's commands. It first
// retries each as it is. When one dies again, it corrects a wrong topic and
// retries, and discards any other.
type operator struct {
	db                        *pgxpool.Pool
	relay, databaseURL, topic string
	workspace                 *testenv.Workspace

	retried  map[string]bool
	discards map[string]time.Time
}

func (o *operator) work(ctx context.Context) {
	for ; ctx.Err() == nil; sleep(ctx, time.Second) {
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

func (o *operator) command(ctx context.Context, ids []string, args ...string) error {
	if len(ids) == 0 {
		return nil
	}
	cmd := exec.Command(o.relay, append(args, ids...)...)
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
