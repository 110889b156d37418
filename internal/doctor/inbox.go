package doctor

import (
	"context"
	"errors"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
)

// inbox says nothing unless the database has an inbox that is in trouble.
func (e *exam) inbox(ctx context.Context, store inboxdb.Store) {
	if e.lost {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	e.check = "inbox"
	refusal, refusalErr := store.Refusal(ctx)
	obstacles, err := store.Obstacles(ctx)
	if err := errors.Join(refusalErr, err); err != nil {
		e.fail("Look at the database's load and log, and run the doctor again.", "could not check: %s", oneLine(err))
	}
	if cause, remedy, refused := strings.Cut(strings.TrimPrefix(refusal, "inbox: "), ". "); refused {
		e.fail(remedy, "%s", cause)
	}
	for _, o := range obstacles {
		e.warn("As the table's owner: "+o.Remedy, "%s", o.Cause)
	}
}
