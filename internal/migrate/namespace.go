package migrate

import (
	"context"
	_ "embed"
	"encoding/hex"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/pgerr"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
)

//go:embed sql/namespace.sql
var namespaceSQL string

// namespace is SQL for that of a new outbox, or "" for none. The default is spelled like the outbox's name.
func (t Target) namespace() string {
	if t.Namespace != nil {
		return pgschema.Literal(*t.Namespace)
	} else if t.Schema == pgschema.Default && t.Shard == "" && !t.OtherDatabase {
		return ""
	}
	name := `replace(replace(current_database(), '%', '%25'), '/', '%2F') || ` +
		pgschema.Literal("/"+strings.NewReplacer("%", "%25", "/", "%2F").Replace(t.Schema))
	if t.Shard != "" {
		return pgschema.Literal(t.Shard+"/") + " || " + name
	}
	return name
}

// setNamespace is a statement that gives an outbox the value of an expression.
func setNamespace(schema, expression string) string {
	before, after, _ := strings.Cut(namespaceSQL, ":namespace")
	return before + expression + binder(schema)(after)
}

// Namespace returns what an outbox mixes into its derived ids, or "". It needs no grant.
func Namespace(ctx context.Context, q Querier, schema string) (string, error) {
	var digits string
	err := q.QueryRow(ctx, `
		SELECT coalesce((SELECT substring(prosrc FROM 'namespace bytea := decode[(]''([0-9a-f]*)00''') FROM pg_catalog.pg_proc
			WHERE proname = 'derive_id' AND proargtypes = '25 25'
			  AND pronamespace = (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = $1::name)), '')`,
		pgx.QueryExecModeExec, schema).Scan(&digits)
	if err != nil {
		return "", err
	}
	name, err := hex.DecodeString(digits)
	return string(name), err
}

// SetNamespace changes that of an existing outbox, and returns the one that it had.
func SetNamespace(ctx context.Context, conn *pgx.Conn, schema, namespace string) (old string, err error) {
	err = alone(ctx, conn, schema, func(tx pgx.Tx) error {
		if old, err = Namespace(ctx, tx, schema); err == nil && old != namespace {
			_, err = tx.Exec(ctx, setNamespace(schema, pgschema.Literal(namespace)))
		}
		return err
	})
	if err != nil {
		return "", fmt.Errorf("setting the namespace: %w", pgerr.Explain(err))
	}
	return old, nil
}
