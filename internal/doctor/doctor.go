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

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
	"github.com/outboxrelay/outbox-relay/internal/term"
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
	Database     outboxdb.Address
	Listen       outboxdb.Address // empty for the same as Database
	PollOnly     bool
	Destinations []Destination
	Topics       []string // to check beside those in the outbox

	place     outboxes.Place // zero for the default schema
	elsewhere bool           // in another database than the address's own
	limits    limits         // zero for the usual ones
}

// Destination is one that the relay serves.
type Destination struct {
	Name string
	Sink sinks.Sink
}

// Finding also says what it is about, where there are several outboxes or destinations.
type Finding struct {
	sinks.Finding
	Outboxes    []string
	Destination string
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
	outbox    string        // its name, if it is one of several
	shared    *sharedChecks // likewise
	db        *outboxdb.DB
	lost      bool                     // the connection broke or froze
	routes    map[string][]sinks.Route // by destination
	namespace *string
	// What is under way. The destination is empty for a check of them all.
	check, destination string
	findings           []Finding
}

func newExam(patient Patient) *exam {
	e := &exam{Patient: patient, routes: map[string][]sinks.Route{}}
	e.limits, e.place.Schema = cmp.Or(e.limits, usualLimits), cmp.Or(e.place.Schema, outboxdb.DefaultSchema)
	for _, d := range e.Destinations {
		for _, topic := range e.Topics {
			e.routes[d.Name] = append(e.routes[d.Name], sinks.Route{Topic: topic})
		}
	}
	return e
}

// Examine runs every check that the earlier ones leave possible.
func Examine(ctx context.Context, patient Patient) []Finding {
	e := newExam(patient)
	if e.Database.URL != "" {
		e.connect(ctx, e.examineOutbox)
	}
	e.examineBrokers(ctx)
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
		e.fail(e.connectFix(err), "%s", oneLine(err))
		return
	}
	e.db = outboxdb.New(pool, e.place.Schema)
	e.run(ctx, "database", e.version)
	checks(ctx, pool)
}

func (e *exam) examineOutbox(ctx context.Context, pool *pgxpool.Pool) {
	e.run(ctx, "grants", e.grants)
	migrated := e.run(ctx, "schema", e.schema)
	e.run(ctx, "pooler", e.pooler)
	if e.shared == nil {
		e.listen(ctx)
	} else if !e.lost {
		e.shared.listen(ctx, e)
	}
	e.run(ctx, "durability", e.durability)
	e.run(ctx, "transactions", e.transactions)
	if migrated {
		e.run(ctx, "bloat", e.bloat)
		for _, d := range e.Destinations {
			e.destination = d.Name
			e.run(ctx, "messages", e.messages)
			e.run(ctx, "pause", e.pause)
			e.run(ctx, "delivery", e.outage)
			e.run(ctx, "repeats", e.repeats)
		}
		if e.destination = ""; e.shared != nil {
			e.run(ctx, "namespace", e.readNamespace)
		}
	}
	switch inbox := func() { e.inbox(ctx, pool, InboxPatient{}) }; {
	case e.elsewhere:
	case e.shared != nil:
		e.shared.inbox.Do(inbox)
	default:
		inbox()
	}
}

// examineBrokers asks them all at once, so that one that is down costs its time only once.
func (e *exam) examineBrokers(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, brokerTimeout)
	defer cancel()
	e.findings = append(e.findings, slices.Concat(outboxes.Map(e.Destinations, len(e.Destinations), func(d Destination) []Finding {
		broker := &exam{Patient: e.Patient, check: "login", destination: d.Name}
		if d.Sink != nil {
			broker.examineBroker(ctx, d.Sink, e.routes[d.Name])
		}
		return broker.findings
	})...)...)
}

func (e *exam) examineBroker(ctx context.Context, sink sinks.Sink, routes []sinks.Route) {
	if inspector, ok := sink.(sinks.Inspector); ok {
		for _, f := range inspector.Inspect(ctx, routes) {
			e.findings = append(e.findings, Finding{Finding: f, Destination: e.label()})
		}
	} else if err := sink.Ready(ctx); err != nil {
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
	if !slices.ContainsFunc(e.findings, func(f Finding) bool { return f.Check == e.check && f.Destination == e.label() }) {
		e.add(sinks.Fine, "", format, args...)
	}
}

func (e *exam) warn(fix, format string, args ...any) { e.add(sinks.Warning, fix, format, args...) }
func (e *exam) fail(fix, format string, args ...any) { e.add(sinks.Failure, fix, format, args...) }

func (e *exam) add(severity sinks.Severity, fix, format string, args ...any) {
	f := Finding{Destination: e.label(), Finding: sinks.Finding{Severity: severity, Check: e.check, Detail: fmt.Sprintf(format, args...), Fix: fix}}
	if !slices.ContainsFunc(e.findings, f.Repeats) {
		e.findings = append(e.findings, f)
	}
}

// Repeats reports whether another finding says the same.
func (f Finding) Repeats(other Finding) bool {
	return f.Finding == other.Finding && f.Destination == other.Destination
}

// label is the destination under way, if it is one of several.
func (e *exam) label() string {
	if len(e.Destinations) > 1 {
		return e.destination
	}
	return ""
}

// command quotes one that acts on the outbox and destination under way.
func (e *exam) command(arguments string) string {
	if e.label() != "" {
		arguments += " --destination " + term.Word(e.destination)
	}
	return "`" + admin.Command(e.outbox, arguments) + "`"
}

// table is the outbox's table of messages, as SQL needs it.
func (e *exam) table() string { return pgschema.Binder(e.place.Schema)("outbox.messages") }
