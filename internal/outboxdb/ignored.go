package outboxdb

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

func ignoredChange(left, of int) error {
	return fmt.Errorf("the database ignored the change to %d of %d rows: %s", left, of, lookForObstacles("messages"))
}

func lookForObstacles(table string) string {
	return "look on the table of " + table + " for a row-level security policy, a trigger or a rule that stands in the way"
}

// checkMissed takes the rows that a job chose and did not change, and fails if any
// still meets the condition. The others were changed by someone else meanwhile.
func (q *Queue) checkMissed(ctx context.Context, missed []pgtype.UUID, changed int, condition string) error {
	if len(missed) == 0 {
		return nil
	}
	var left int
	err := q.transact(ctx, func(b *pgx.Batch) {
		oneRow(b.Queue(`SELECT count(*) FROM unnest($2::uuid[]) r (id), LATERAL (
			SELECT FROM outbox.messages WHERE destination = $1 AND id = r.id AND `+condition+` LIMIT 1) m`, q.destination, missed), &left)
	})
	if err != nil || left == 0 {
		return err
	}
	return ignoredChange(left, changed+len(missed))
}
