-- A crash resets the running count of live rows, but not the last estimate.
SELECT greatest(n_live_tup, reltuples::bigint), n_dead_tup, pg_relation_size(c.oid),
       current_setting('autovacuum')::bool AND current_setting('track_counts')::bool,
       coalesce((SELECT option_value::bool FROM pg_options_to_table(reloptions) WHERE option_name = 'autovacuum_enabled'), true)
FROM pg_class c JOIN pg_stat_user_tables ON relid = c.oid WHERE c.oid = 'outbox.messages'::regclass
