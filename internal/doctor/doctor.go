// Package doctor examines a relay's database and broker, and says how to mend
// what it finds. It publishes nothing and creates nothing.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// The server gives up first, so that the connection survives for the next check.
	statementTimeout = 10 * time.Second
	checkTimeout     = 15 * time.Second
	brokerTimeout    = 25 * time.Second
)

// Patient is one relay's settings. What is left out goes unchecked.
type Patient struct {
	Database    outboxdb.Address
	ListenURL   string // empty for the same as Database
	PollOnly    bool
	Destination string
	Sink        sinks.Sink
	Topics      []string // to check beside those in the outbox

	limits limits // zero for the usual ones
}

// limits say where a figure starts to be worth a warning.
type limits struct {
	transactionTime time.Duration
	transactionAge  int64 // in transactions begun since
	deadRows        int64
	tableBytes      int64
}

var usualLimits = limits{transactionTime: 5 * time.Minute, transactionAge: 1_000_000, deadRows: 200_000, tableBytes: 1 << 30}

// exam gathers the findings of one run.
type exam struct {
	Patient
	db       *outboxdb.DB
	lost     bool // the connection broke or froze
	routes   []sinks.Route
	check    string // the one under way
	findings []sinks.Finding
}

// Examine runs every check that the earlier ones leave possible.
func Examine(ctx context.Context, patient Patient) []sinks.Finding {
	e := &exam{Patient: patient}
	e.limits = cmp.Or(e.limits, usualLimits)
	for _, topic := range e.Topics {
		e.routes = append(e.routes, sinks.Route{Topic: topic})
	}
	if e.Database.URL != "" {
		e.connect(ctx, e.examineOutbox)
	}
	if e.Sink != nil {
		e.examineBroker(ctx)
	}
	return e.findings
}

// connect runs the checks of a database, if that answers.
func (e *exam) connect(ctx context.Context, checks func(context.Context, *pgxpool.Pool)) {
	e.check = "database"
	pool, err := e.Database.DoctorPool()
	if err != nil {
		e.fail("Correct RELAY_DATABASE_URL.", "the address is not valid")
		return
	}
	defer pool.Close()
	if err := pool.AcquireFunc(ctx, func(*pgxpool.Conn) error { return nil }); err != nil {
		e.fail(connectFix(err), "%s", oneLine(err))
		return
	}
	e.db = outboxdb.New(pool, outboxdb.DefaultSchema)
	e.run(ctx, "database", e.version)
	checks(ctx, pool)
}

func (e *exam) examineOutbox(ctx context.Context, pool *pgxpool.Pool) {
	e.run(ctx, "grants", e.grants)
	migrated := e.run(ctx, "schema", e.schema)
	e.run(ctx, "pooler", e.pooler)
	e.listen(ctx)
	e.run(ctx, "durability", e.durability)
	e.run(ctx, "transactions", e.transactions)
	if migrated {
		e.run(ctx, "bloat", e.bloat)
		e.run(ctx, "messages", e.messages)
		e.run(ctx, "pause", e.pause)
	}
	e.inbox(ctx, pool, InboxPatient{})
}

func (e *exam) examineBroker(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, brokerTimeout)
	defer cancel()
	if inspector, ok := e.Sink.(sinks.Inspector); ok {
		e.findings = append(e.findings, inspector.Inspect(ctx, e.routes)...)
		return
	}
	e.check = "login"
	if err := e.Sink.Ready(ctx); err != nil {
		e.fail("Start the broker, or correct the sink's variables.", "%v", err)
	} else {
		e.fine("the sink is ready; it has no further checks")
	}
}

// errUnmigrated ends a check that has reported a schema of no use to later ones.
var errUnmigrated = errors.New("unmigrated")

// run gives a check a read-only transaction, and reports whether it got through.
func (e *exam) run(ctx context.Context, name string, check func(context.Context, outboxdb.Exam) error) bool {
	if e.lost {
		return false // the check that lost it has said so
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	e.check = name
	err := e.db.Examine(ctx, statementTimeout, check)
	const notAllowed = "42501"
	switch {
	case err == nil, errors.Is(err, errUnmigrated):
	case outboxdb.SQLState(err) == notAllowed:
		e.warn("Run the doctor as the relay's role, with the grants in docs/schema.md.", "not checked: %v", err)
	case outboxdb.IsLockTimeout(err):
		e.fail("End the session that holds the lock. To find it: SELECT pid FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND granted;",
			"another session has locked a table of the outbox")
	default:
		e.lost = outboxdb.SQLState(err) == ""
		e.fail("Look at the database's load and log, and run the doctor again.", "could not check: %v", err)
	}
	return err == nil
}

// fine reports that all is well, unless the check has found something.
func (e *exam) fine(format string, args ...any) {
	if !slices.ContainsFunc(e.findings, func(f sinks.Finding) bool { return f.Check == e.check }) {
		e.add(sinks.Fine, "", format, args...)
	}
}

func (e *exam) warn(fix, format string, args ...any) { e.add(sinks.Warning, fix, format, args...) }
func (e *exam) fail(fix, format string, args ...any) { e.add(sinks.Failure, fix, format, args...) }

func (e *exam) add(severity sinks.Severity, fix, format string, args ...any) {
	e.findings = append(e.findings, sinks.Finding{Severity: severity, Check: e.check, Detail: fmt.Sprintf(format, args...), Fix: fix})
}
