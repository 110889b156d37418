package inboxdb

import (
	"context"
	_ "embed"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/outboxrelay/outbox-relay/internal/pgerr"
)

// Obstacle is something that can keep rows from a consumer, and the statement that removes it.
type Obstacle struct{ Cause, Remedy string }

//go:embed sql/obstacles.sql
var obstaclesSQL string

// Obstacles needs no grant, and finds none in a database without an inbox.
func (s Store) Obstacles(ctx context.Context) ([]Obstacle, error) {
	rows, _ := s.pool.Query(ctx, obstaclesSQL, s.schema)
	found, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Obstacle])
	return found, pgerr.Explain(err)
}

//go:embed sql/missing_grants.sql
var missingGrantsSQL string

// MissingGrants lists what the role lacks to receive or consume, each as it would follow GRANT.
func (s Store) MissingGrants(ctx context.Context) ([]string, error) {
	rows, _ := s.pool.Query(ctx, missingGrantsSQL, s.schema)
	found, err := pgx.CollectRows(rows, pgx.RowTo[string])
	return found, pgerr.Explain(err)
}

// NoGrant reports whether a statement failed for want of one.
func NoGrant(err error) bool { return SQLState(err) == "42501" }

// Refusal returns what a consumer with this role is told about row-level
// security. It is empty if all is well, or if the role has no inbox to use.
func (s Store) Refusal(ctx context.Context) (string, error) {
	_, err := s.pool.Exec(ctx, inSchema(s.schema, `SELECT inbox.require_every_row('inbox.parked', 'inbox.claims', 'inbox.settings', 'inbox.starts', 'inbox.ready')`))
	if refused, ok := errors.AsType[*pgconn.PgError](err); ok {
		switch refused.Code {
		case "IB004":
			return refused.Message, nil
		case "3F000", "42883", "42P01", "42501": // no schema, an old one, no grant
			return "", nil
		}
	}
	return "", pgerr.Explain(err)
}
