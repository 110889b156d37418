package outboxdb

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
)

// Namespace returns what the outbox mixes into the ids that it derives from a dedup_key, or "" if nothing.
func (db *DB) Namespace(ctx context.Context) (namespace string, err error) {
	err = db.WithConn(ctx, func(conn *pgx.Conn) error {
		namespace, err = migrate.Namespace(ctx, conn, db.schema)
		return db.failed(err)
	})
	return namespace, err
}
