-- For the schema $1: which of the tables $2 it lacks, whether it has an outbox's marker, and its functions, and
-- whether those were made for another name, which shows in a lock number other than $3.
-- It needs no grant, takes no lock and reads only this schema's part of the catalog.
WITH home AS MATERIALIZED (SELECT (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = $1::name) AS oid),
tables AS MATERIALIZED (
    SELECT name, (SELECT c.oid FROM pg_catalog.pg_class c WHERE relname = name AND relnamespace = home.oid AND relkind IN ('r', 'p')) AS oid
    FROM home, unnest($2::name[]) name),
functions AS MATERIALIZED (
    SELECT p.* FROM home, pg_catalog.pg_depend,
        LATERAL (SELECT proname, proargnames, prosrc FROM pg_catalog.pg_proc WHERE oid = objid OFFSET 0) p
    WHERE refclassid = 'pg_catalog.pg_namespace'::regclass AND refobjid = home.oid AND classid = 'pg_catalog.pg_proc'::regclass)
SELECT coalesce((SELECT string_agg(name, ' ' ORDER BY name) FROM tables WHERE oid IS NULL), ''),
       EXISTS (SELECT FROM pg_catalog.pg_attribute WHERE attrelid = (SELECT oid FROM tables WHERE name = 'lanes') AND attname = 'reopened_seq'),
       EXISTS (SELECT FROM functions WHERE proname = 'refuse_size' AND proargnames = '{what,size,most}'),
       EXISTS (SELECT FROM functions WHERE proname IN ('admit', 'enqueue') AND strpos(prosrc, '''outbox: ') > 0
               AND strpos(prosrc, 'advisory_xact_lock') > 0 AND strpos(prosrc, $3::text) = 0)
       OR EXISTS (SELECT FROM home, pg_catalog.pg_trigger,
                      LATERAL (SELECT proname, pronamespace FROM pg_catalog.pg_proc WHERE oid = tgfoid OFFSET 0) p
                  WHERE tgrelid = (SELECT oid FROM tables WHERE name = 'messages') AND tgname IN ('admit', '~admit', 'derive', 'revive', 'doorbell', 'keep_erased')
                    AND proname IN ('admit', 'derive', 'revive', 'ring', 'keep_erased') AND pronamespace <> home.oid)
