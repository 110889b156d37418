-- The columns of DatabaseState, for all of the server's or only the one named $1. DROP DATABASE, a rename
-- and a copy take such a lock while they wait five seconds for the database's sessions to end.
SELECT d.oid, datname, datistemplate,
       d.oid = ANY (ARRAY(SELECT objid FROM pg_locks WHERE locktype = 'object' AND classid = 'pg_database'::regclass
                          AND mode IN ('AccessExclusiveLock', 'ShareLock'))),
       pg_stat_get_db_tuples_inserted(d.oid) + pg_stat_get_db_tuples_updated(d.oid) + pg_stat_get_db_tuples_deleted(d.oid),
       NOT current_setting('track_counts')::boolean OR d.oid = ANY (ARRAY(
           SELECT datid FROM pg_stat_get_activity(NULL)
           WHERE datid IS NOT NULL AND usesysid IS NOT NULL AND application_name !~ '(^| )outbox-relay '
             AND (state = 'idle' AND state_change < now() - interval '12 s') IS NOT TRUE))
FROM pg_database d WHERE $1::text IN ('', datname::text) AND datconnlimit <> -2
ORDER BY datname
