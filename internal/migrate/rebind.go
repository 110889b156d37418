package migrate

import (
	"context"
	_ "embed"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/pgerr"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
)

//go:embed sql/definitions.sql
var definitionsSQL string

// Rebind makes the functions and triggers of a copied or renamed outbox its own,
// and reports whether it had to. Rows, grants and the namespace stay.
func Rebind(ctx context.Context, conn *pgx.Conn, schema string) (changed bool, err error) {
	err = alone(ctx, conn, schema, func(tx pgx.Tx) error {
		s, err := inspect(ctx, tx, schema)
		if changed = s.marked && s.astray; err != nil || !changed {
			return err
		}
		script, err := definitions(ctx, tx, schema)
		if err == nil {
			_, err = tx.Exec(ctx, script)
		}
		return err
	})
	if err != nil {
		return false, fmt.Errorf("rebinding: %w", pgerr.Explain(err))
	}
	return changed, nil
}

// definitions learns what the functions and triggers should be at the schema's
// version, by installing that under its name and rolling back.
func definitions(ctx context.Context, tx pgx.Tx, schema string) (script string, err error) {
	files := Target{Schema: schema}.files()
	version, err := Version(ctx, tx, schema)
	if err != nil {
		return "", err
	} else if version > len(files) {
		return "", fmt.Errorf("%w: the %s schema is at version %d; upgrade Outbox Relay", ErrOldBinary, Shown(schema), version)
	}
	aside := fmt.Sprint("outbox_aside_", pgschema.LockSpace(schema))
	trial := `SAVEPOINT trial; ALTER SCHEMA ` + pgschema.Identifier(schema) + ` RENAME TO ` + aside + ";\n"
	for _, f := range files[:version] {
		trial += f.sql
	}
	if _, err := tx.Exec(ctx, trial); err != nil {
		return "", err
	}
	if err := tx.QueryRow(ctx, definitionsSQL, pgx.QueryExecModeExec, schema, aside).Scan(&script); err != nil {
		return "", err
	}
	_, err = tx.Exec(ctx, `ROLLBACK TO trial`)
	return script, err
}
