package doctor

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/remedy"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// InboxPatient is a consumer's database and, if they are set, its receiver's settings.
type InboxPatient struct {
	Database   outboxdb.Address
	Consumer   string
	MaxWaiting int
	// Source describes the queue or the topics.
	Source func(context.Context) (string, error)
}

// HasOnlyInbox is false also if the database does not answer.
func HasOnlyInbox(ctx context.Context, database outboxdb.Address) bool {
	if database.URL == "" {
		return false
	}
	pool, err := database.DoctorPool()
	if err != nil {
		return false
	}
	defer pool.Close()
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	only, _ := migrate.OnlyInbox(ctx, pool)
	return only
}

// ExamineInbox is Examine for the consumer's side.
func ExamineInbox(ctx context.Context, patient InboxPatient) []Finding {
	e := newExam(Patient{Database: patient.Database})
	if e.Database.URL != "" {
		e.connect(ctx, func(ctx context.Context, pool *pgxpool.Pool) {
			usable := e.inboxSchema(ctx, pool)
			if e.inbox(ctx, pool, patient); usable {
				e.fine("no message needs attention")
			}
		})
	}
	if e.check = "source"; patient.Source != nil {
		ctx, cancel := context.WithTimeout(ctx, brokerTimeout)
		defer cancel()
		if found, err := patient.Source(ctx); err != nil {
			e.fail(cmp.Or(remedy.Of(err), "Start the broker, create what is missing, or correct its variables."), "%s", oneLine(err))
		} else {
			e.fine("%s", found)
		}
	}
	return e.findings
}

// inboxSchema reports whether this role can work on the inbox.
func (e *exam) inboxSchema(ctx context.Context, pool *pgxpool.Pool) bool {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	e.check = "grants"
	missing, err := inboxdb.New(pool, inboxdb.DefaultSchema).MissingGrants(ctx)
	if len(missing) > 0 {
		e.fail("As the schema's owner: GRANT "+strings.Join(missing, "; GRANT ")+";", "the role lacks some of a consumer's grants")
		return false
	}
	if e.check = "schema"; err == nil {
		err = migrate.Check(ctx, pool, "inbox")
	}
	switch {
	case errors.Is(err, migrate.ErrOldBinary):
		e.fail("Install a newer release of the relay.", "%v", err)
	case errors.Is(err, migrate.ErrOutdated):
		e.fail("Run `relay migrate --inbox` as a role that may create the schema, or that owns it.", "%v", err)
	case err != nil:
		e.fail("Look at the database's load and log, and run the doctor again.", "could not check: %s", oneLine(err))
	}
	e.fine("the inbox is up to date, and the role has a consumer's grants")
	return err == nil
}

// inbox says nothing unless the database has an inbox that is in trouble.
func (e *exam) inbox(ctx context.Context, pool *pgxpool.Pool, patient InboxPatient) {
	if e.lost {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	e.check = "inbox"
	store := inboxdb.New(pool, inboxdb.DefaultSchema)
	refusal, refusalErr := store.Refusal(ctx)
	obstacles, err := store.Obstacles(ctx)
	if err := errors.Join(refusalErr, err); err != nil {
		e.fail("Look at the database's load and log, and run the doctor again.", "could not check: %s", oneLine(err))
	}
	if cause, fix, refused := strings.Cut(strings.TrimPrefix(refusal, "inbox: "), ". "); refused {
		e.fail(fix, "%s", cause)
	}
	for _, o := range obstacles {
		e.warn("As the table's owner: "+o.Remedy, "%s", o.Cause)
	}
	if refusal == "" && migrate.Check(ctx, pool, "inbox") == nil {
		e.inboxMessages(ctx, store, patient)
	}
}

func (e *exam) inboxMessages(ctx context.Context, store inboxdb.Store, patient InboxPatient) {
	consumers, err := admin.InboxStatus(ctx, store)
	if err != nil && !inboxdb.NoGrant(err) {
		e.fail("Look at the database's load and log, and run the doctor again.", "could not count the messages: %s", oneLine(err))
	}
	for _, c := range consumers {
		if total := c.Waiting + c.Retrying + c.Held + c.Parked; c.Consumer == patient.Consumer && total >= int64(patient.MaxWaiting) {
			e.fail("Run more workers, mend what is parked, or raise RELAY_MAX_WAITING.",
				"%s has %s in the inbox, so its receivers read no more", term.Word(c.Consumer), term.Plural(total, "message"))
		}
		for _, p := range c.Problems {
			e.warn(p.Next, "%s: %s", term.Word(c.Consumer), p.Text)
		}
	}
}
