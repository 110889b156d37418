package outboxdb

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
)

// Exam is a read-only transaction in which the doctor asks its questions.
type Exam struct {
	tx *transaction

	Major          int
	Database, Role string
	QuotedRole     string // as SQL needs it
	SeesAll        bool   // the role can see other roles' sessions
	HasSchema      bool
}

// Examine runs a check in a transaction whose statements may each take limit.
func (db *DB) Examine(ctx context.Context, limit time.Duration, check func(context.Context, Exam) error) (err error) {
	var x Exam
	x.tx, err = db.open(ctx, readCommitted+` READ ONLY`, limit, func(b *pgx.Batch) {
		b.Queue(`SET LOCAL lock_timeout = '2s'`)
		oneRow(b.Queue(`
			SELECT current_setting('server_version_num')::int / 10000, current_database(), current_user, quote_ident(current_user),
			       pg_has_role('pg_read_all_stats', 'USAGE'), to_regnamespace(quote_ident($1)) IS NOT NULL`, db.schema),
			&x.Major, &x.Database, &x.Role, &x.QuotedRole, &x.SeesAll, &x.HasSchema)
	})
	if err != nil {
		return err
	}
	defer x.tx.End(ctx)
	return check(ctx, x)
}

// query returns rows that also carry its error.
func (x Exam) query(ctx context.Context, sql string, args ...any) pgx.Rows {
	rows, _ := x.tx.conn.Query(ctx, x.tx.db.bind(sql), args...)
	return rows
}

// Pooled reports whether a pooler is in between.
func (x Exam) Pooled(ctx context.Context) (bool, error) { return isPooled(ctx, x.tx.conn) }

// MissingGrants lists what the role lacks to run a relay, each as it would follow GRANT.
func (x Exam) MissingGrants(ctx context.Context) ([]string, error) {
	return pgx.CollectRows(x.query(ctx, statement("doctor/missing_grants"), x.tx.db.schema), pgx.RowTo[string])
}

// Schema is the state of what the migrations made.
type Schema struct {
	Version, SequenceCache int64
	DisabledTriggers       []string
}

// Schema fails as migrate.Check does if this build cannot work on the schema.
func (x Exam) Schema(ctx context.Context) (Schema, error) {
	if err := migrate.Check(ctx, x.tx.conn, x.tx.db.schema); err != nil {
		return Schema{}, err
	}
	version, err := migrate.Version(ctx, x.tx.conn, x.tx.db.schema)
	if err != nil {
		return Schema{}, err
	}
	return pgx.CollectOneRow(x.query(ctx, `
		SELECT $1::bigint, seqcache, ARRAY(
			SELECT quote_ident(tgname) FROM pg_trigger WHERE tgrelid = 'outbox.messages'::regclass
			AND tgname IN ('admit', '~admit', 'derive', 'revive', 'doorbell', 'keep_erased') AND tgenabled IN ('D', 'R') ORDER BY tgname)
		FROM pg_sequence WHERE seqrelid = 'outbox.messages_seq_seq'::regclass`, version), pgx.RowToStructByPos[Schema])
}

// Namespace is DB.Namespace.
func (x Exam) Namespace(ctx context.Context) (string, error) {
	return migrate.Namespace(ctx, x.tx.conn, x.tx.db.schema)
}

// Durability is what decides whether a commit survives a crash or a failover.
type Durability struct {
	Fsync, FullPageWrites, AsynchronousCommit, Unlogged, AsynchronousStandby bool
	// AsynchronousFor lists the roles and databases that commit so, each as it would follow ALTER.
	AsynchronousFor []string
}

// Durability reads the server's settings.
func (x Exam) Durability(ctx context.Context) (Durability, error) {
	return pgx.CollectOneRow(x.query(ctx, statement("doctor/durability"), x.tx.db.schema), pgx.RowToStructByPos[Durability])
}

// VacuumHolder is something that keeps vacuum from removing sent rows.
type VacuumHolder struct {
	What, Fix string
	Open      time.Duration // 0 if unknown
	Age       int64         // in transactions begun since
}

// VacuumHolders returns the oldest five that are over either limit.
func (x Exam) VacuumHolders(ctx context.Context, open time.Duration, age int64) ([]VacuumHolder, error) {
	return pgx.CollectRows(x.query(ctx, statement("doctor/vacuum_holders"), open.Milliseconds(), age), pgx.RowToStructByPos[VacuumHolder])
}

// Bloat is the size of the table of messages, and whether autovacuum looks after it.
type Bloat struct {
	Live, Dead, Bytes           int64
	ServerVacuums, TableVacuums bool
}

// Bloat reads the table's statistics.
func (x Exam) Bloat(ctx context.Context) (Bloat, error) {
	return pgx.CollectOneRow(x.query(ctx, statement("doctor/bloat")), pgx.RowToStructByPos[Bloat])
}

// RouteSample is the sampled messages of one route and status.
type RouteSample struct {
	Topic, Exchange, Status string
	Count                   int64
	Error                   string // one of their last errors
}

// Routes samples a destination's messages. The dead and retrying ones come first.
func (x Exam) Routes(ctx context.Context, destination string) ([]RouteSample, error) {
	return pgx.CollectRows(x.query(ctx, statement("doctor/routes"), destination, Lanes), pgx.RowToStructByPos[RouteSample])
}

// RepeatedAt is as in Service, and fails with pgx.ErrNoRows if that never happened.
func (x Exam) RepeatedAt(ctx context.Context, destination string) (time.Time, error) {
	return pgx.CollectOneRow(x.query(ctx, repeatedSQL, destination), pgx.RowTo[time.Time])
}

// PausedSince fails with pgx.ErrNoRows if the destination is not paused.
func (x Exam) PausedSince(ctx context.Context, destination string) (time.Time, error) {
	return pgx.CollectOneRow(x.query(ctx, `SELECT since FROM outbox.pauses WHERE destination = $1`, destination), pgx.RowTo[time.Time])
}
