package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

func (e *exam) grants(ctx context.Context, x outboxdb.Exam) error {
	missing, err := x.MissingGrants(ctx)
	if err != nil || !x.HasSchema {
		return err
	}
	if len(missing) > 0 {
		fix := "As the schema's owner:"
		for _, grant := range missing {
			fix += fmt.Sprintf(" GRANT %s TO %s;", grant, x.QuotedRole)
		}
		e.fail(fix, "role %s lacks %s", x.QuotedRole, strings.Join(missing, "; "))
	}
	e.fine("role %s has all that the relay needs", x.QuotedRole)
	return nil
}

func (e *exam) schema(ctx context.Context, x outboxdb.Exam) error {
	schema, err := x.Schema(ctx)
	if errors.Is(err, migrate.ErrOldBinary) {
		e.fail("Install a newer release of the relay.", "%v", err)
		return errUnmigrated
	} else if errors.Is(err, migrate.ErrOutdated) {
		e.fail("Run `relay migrate` as a role that may create the schema, or that owns it.", "%v", err)
		return errUnmigrated
	} else if err != nil {
		return err
	}
	if err := e.hazards(ctx, x); err != nil {
		return err
	}
	for _, trigger := range schema.DisabledTriggers {
		e.warn("ALTER TABLE "+e.table()+" ENABLE ALWAYS TRIGGER "+trigger+";", "the trigger %s is disabled, so %s", trigger, map[string]string{
			"admit":       "rows are not checked and deliver_at is ignored",
			`"~admit"`:    "writers' inserts fail",
			"derive":      "a row whose key is changed stays in the wrong lane",
			"revive":      "a status that is set by hand can strand a row, or lose its place",
			"doorbell":    "writers wake no relay",
			"keep_erased": "an erased message can be made to send by hand",
		}[trigger])
	}
	e.fine("version %d", schema.Version)
	return nil
}
