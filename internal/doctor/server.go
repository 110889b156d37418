package doctor

import (
	"context"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/term"
)

// Writers commit under roles of their own, so every role's setting counts.
const hastyCommitsSQL = `
	SELECT CASE WHEN setrole = 0 AND setdatabase <> 0 THEN 'DATABASE ' || quote_ident(current_database())
	            ELSE 'ROLE ' || CASE WHEN setrole = 0 THEN 'ALL' ELSE setrole::regrole::text END
	                 || CASE WHEN setdatabase = 0 THEN '' ELSE ' IN DATABASE ' || quote_ident(current_database()) END END
	FROM pg_db_role_setting, unnest(setconfig) setting
	WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
	  AND setting ~* '^synchronous_commit=(off|false|no|0)$'
	ORDER BY 1 LIMIT 10`

// A physical standby's connection has no database.
const durabilitySQL = `
	SELECT current_setting('fsync')::bool, current_setting('full_page_writes')::bool,
	       (SELECT setting = 'off' AND source NOT IN ('global', 'database', 'user', 'database user')
	        FROM pg_settings WHERE name = 'synchronous_commit'),
	       EXISTS (SELECT FROM pg_class WHERE relname = 'messages' AND relnamespace = to_regnamespace('outbox') AND relpersistence = 'u'),
	       EXISTS (SELECT FROM pg_stat_replication JOIN pg_stat_activity USING (pid) WHERE datid IS NULL)
	           AND (current_setting('synchronous_standby_names') = '' OR current_setting('synchronous_commit') = 'local')`

func (e *exam) durability(ctx context.Context, tx pgx.Tx) error {
	var fsync, fullPages, hasty, unlogged, asynchronousStandby bool
	if err := tx.QueryRow(ctx, durabilitySQL).Scan(&fsync, &fullPages, &hasty, &unlogged, &asynchronousStandby); err != nil {
		return err
	}
	hastyOwners, err := texts(ctx, tx, hastyCommitsSQL)
	if err != nil {
		return err
	}
	const turnOn, undone = "Set %s = on in the server's configuration, and reload it.", "can undo a commit whose message was already sent"
	if !fsync {
		e.warn(fmt.Sprintf(turnOn, "fsync"), "fsync is off, so a power cut can lose or corrupt committed rows")
	}
	if !fullPages {
		e.warn(fmt.Sprintf(turnOn, "full_page_writes"), "full_page_writes is off, so a power cut can corrupt rows unless the storage writes pages whole")
	}
	if hasty {
		e.warn(fmt.Sprintf(turnOn, "synchronous_commit"), "synchronous_commit is off, so a crash %s", undone)
	}
	for _, owner := range hastyOwners {
		e.warn("If it writes to the outbox: ALTER "+owner+" SET synchronous_commit = on;", "synchronous_commit is off for %s, so a crash %s", owner, undone)
	}
	if unlogged {
		e.warn("ALTER TABLE outbox.messages SET LOGGED;", "outbox.messages is unlogged, so a crash empties it")
	}
	if asynchronousStandby {
		e.warn("If you fail over to it, name it in synchronous_standby_names, with synchronous_commit = on.",
			"commits do not wait for any standby, so a failover %s", undone)
	}
	e.fine("commits wait for the disk")
	return nil
}

// What keeps vacuum from removing sent rows: a snapshot in this database, a
// transaction id in any, or a standby's feedback. Autovacuum has no user.
// A query's text stays out, since it may hold secrets.
const holdersSQL = `
	SELECT what, fix, coalesce(clock_timestamp() - since, '0'), age FROM (
		SELECT format('session %s of role %I (%s)', pid, usename, coalesce(nullif(application_name, ''), 'unnamed')) AS what,
		       format('Let it finish, or end it: SELECT pg_terminate_backend(%s);', pid) AS fix,
		       xact_start AS since, greatest(age(backend_xmin), age(backend_xid)) AS age
		FROM pg_stat_activity
		WHERE pid <> pg_backend_pid() AND usename IS NOT NULL
		  AND (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL AND coalesce(datname = current_database(), true))
		UNION ALL
		SELECT format('prepared transaction %L', gid),
		       format('Ask its owner, then in database %I run COMMIT PREPARED %2$L; or ROLLBACK PREPARED %2$L;', database, gid),
		       prepared, age(transaction)
		FROM pg_prepared_xacts
		UNION ALL
		SELECT format('replication slot %s', slot_name),
		       format('Let its standby catch up. If that is gone: SELECT pg_drop_replication_slot(%L);', slot_name), NULL, age(xmin)
		FROM pg_replication_slots WHERE xmin IS NOT NULL
	) holders
	WHERE since < clock_timestamp() - $1::bigint * interval '1 ms' OR age > $2::bigint
	ORDER BY age DESC LIMIT 5`

func (e *exam) transactions(ctx context.Context, tx pgx.Tx) error {
	var what, fix string
	var open time.Duration
	var age int64
	rows, _ := tx.Query(ctx, holdersSQL, e.limits.transactionTime.Milliseconds(), e.limits.transactionAge)
	_, err := pgx.ForEachRow(rows, []any{&what, &fix, &open, &age}, func() error {
		length := term.Plural(age, "transaction")
		if open > 0 {
			length = term.Duration(open)
		}
		e.warn(fix, "%s has held back vacuum for %s, so the outbox grows", what, length)
		return nil
	})
	if err != nil {
		return err
	}
	var seesAll bool
	if err := tx.QueryRow(ctx, `SELECT pg_has_role('pg_read_all_stats', 'USAGE')`).Scan(&seesAll); err != nil {
		return err
	}
	if seesAll {
		e.fine("none has been open for over %s", term.Duration(e.limits.transactionTime))
	} else {
		e.fine("none is over %s old; with pg_read_all_stats, this role would see other roles' times too",
			term.Plural(e.limits.transactionAge, "transaction"))
	}
	return nil
}

// A crash resets the running count of live rows, but not the last estimate.
const bloatSQL = `
	SELECT greatest(n_live_tup, reltuples::bigint), n_dead_tup, pg_relation_size(c.oid),
	       current_setting('autovacuum')::bool AND current_setting('track_counts')::bool,
	       coalesce((SELECT option_value::bool FROM pg_options_to_table(reloptions) WHERE option_name = 'autovacuum_enabled'), true)
	FROM pg_class c JOIN pg_stat_user_tables ON relid = c.oid WHERE c.oid = 'outbox.messages'::regclass`

func (e *exam) bloat(ctx context.Context, tx pgx.Tx) error {
	var live, dead, bytes int64
	var serverVacuums, tableVacuums bool
	if err := tx.QueryRow(ctx, bloatSQL).Scan(&live, &dead, &bytes, &serverVacuums, &tableVacuums); err != nil {
		return err
	}
	if !serverVacuums {
		e.warn("Set autovacuum = on and track_counts = on in the server's configuration, and reload it.",
			"autovacuum is off, so the outbox grows without end")
	}
	if !tableVacuums {
		e.warn("ALTER TABLE outbox.messages RESET (autovacuum_enabled);", "autovacuum is off for outbox.messages, so it grows without end")
	}
	size := humanize.IBytes(uint64(bytes))
	// Large values are stored apart, so a page has room for about four rows at least.
	const page = 8192
	switch {
	case dead > e.limits.deadRows && dead > live/5:
		e.warn("End any long transaction, then run: VACUUM outbox.messages;",
			"vacuum is behind: about %s, beside %s", term.Plural(dead, "old row version"), term.Plural(live, "row"))
	case bytes > e.limits.tableBytes && bytes > (live+dead)*page:
		e.warn("New rows reuse the space. To get it back, use pg_repack, or VACUUM FULL outbox.messages, which stops writers while it runs.",
			"the table is mostly empty: %s for about %s", size, term.Plural(live, "row"))
	}
	e.fine("%s for about %s and %s", size, term.Plural(live, "row"), term.Plural(dead, "old row version"))
	return nil
}
