package testenv

import (
	"context"
	"os/exec"
)

// StartStandby starts a read-only server that streams from this one, asynchronously.
func (p *Postgres) StartStandby(ctx context.Context, settings ...string) (*Postgres, error) {
	return startPostgres(ctx, settings,
		"pg_basebackup", "--dbname="+p.URL("postgres"), "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
}

// Promote makes a standby take writes, and returns when it does.
func (p *Postgres) Promote(ctx context.Context) error {
	return p.Exec(ctx, "postgres", `DO 'BEGIN ASSERT pg_promote(wait_seconds => 170); END'`)
}

// Restore copies the database at fromURL, which may be on any server, into the
// empty one at toURL, with pg_dump and pg_restore.
func (p *Postgres) Restore(ctx context.Context, fromURL, toURL string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	file := p.workspace.path(uniqueName("dump"))
	if err := p.workspace.run(ctx, "pg_dump", exec.Command(p.Bin("pg_dump"), "--format=custom", "--file="+file, fromURL)); err != nil {
		return err
	}
	return p.workspace.run(ctx, "pg_restore", exec.Command(p.Bin("pg_restore"), "--exit-on-error", "--dbname="+toURL, file))
}
