package outboxdb

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
)

// operatorGrants are those of docs/schema.md, apart from the use of the schema.
var operatorGrants = []string{
	`SELECT ON outbox.messages, outbox.lanes, outbox.pauses, outbox.actions, outbox.schema_migrations`,
	`UPDATE (status, attempts, pushbacks, next_attempt_at, sent_at, closed_at, replays, first_sent_at, action_ids) ON outbox.messages`,
	`UPDATE (generation, reopened_seq) ON outbox.lanes`,
	`INSERT (destination, action, actor, reason, selection), UPDATE (messages) ON outbox.actions`,
	`INSERT, DELETE ON outbox.pauses`,
}

// IsDenied reports whether the role lacks a grant.
func IsDenied(err error) bool { return SQLState(err) == "42501" }

// operate is write for what needs an operator's grants. It spells them out for a role that lacks one.
func (s Store) operate(ctx context.Context, queue func(*pgx.Batch)) error {
	return s.writeWith(ctx, operatorGrants, queue)
}

func (s Store) writeWith(ctx context.Context, needed []string, queue func(*pgx.Batch)) error {
	err := s.write(ctx, queue)
	var role string
	if !IsDenied(err) || s.read(ctx, func(b *pgx.Batch) { oneRow(b.Queue(`SELECT quote_ident(current_user)`), &role) }) != nil {
		return err
	}
	var grants strings.Builder
	for _, grant := range needed {
		fmt.Fprintf(&grants, "\nGRANT %s TO %s;", s.db.bind(grant), role)
	}
	return fmt.Errorf("%w\nHave the schema's owner run:%s", err, &grants)
}
