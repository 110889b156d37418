-- The hazards that the catalog shows, as the columns of Hazard. With $1, this session is a relay. Anyone
-- else judges the roles of the relays that are connected or, failing those, all that could run one.
-- $2 is the SQL that renumbers all unfinished rows.
WITH tables AS (
    SELECT c.oid, format('%I.%I', nspname, relname) AS name, relname, relowner, relrowsecurity, relforcerowsecurity
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = ANY (ARRAY['outbox.messages', 'outbox.lanes', 'outbox.pauses', 'outbox.epoch']::regclass[])
), messages AS (
    SELECT * FROM tables WHERE relname = 'messages'
), connected AS (
    SELECT usesysid FROM pg_stat_activity
    WHERE NOT $1::boolean AND datname = current_database() AND application_name ~ '(^| )outbox-relay \S+ [0-9a-f]{8}$'
), roles AS (
    SELECT oid, rolname, rolname = current_user AS mine, CASE
        WHEN $1 THEN rolname = current_user
        WHEN oid IN (SELECT * FROM connected) THEN true
        WHEN rolname = current_user OR rolcanlogin AND NOT EXISTS (SELECT FROM connected)
            THEN has_table_privilege(oid, 'outbox.epoch', 'INSERT') AND has_table_privilege(oid, 'outbox.messages', 'UPDATE')
        ELSE false END AS relays
    FROM pg_roles WHERE NOT rolsuper AND NOT rolbypassrls
), barred AS (
    -- A policy lets a command through only if it is plainly true.
    SELECT t.oid, t.name, r.rolname, r.relays, c.command, p.narrow
    FROM tables t, roles r, (VALUES ('r', 'SELECT', '{messages,lanes,pauses,epoch}'::name[]), ('a', 'INSERT', '{lanes,epoch}'),
                                    ('w', 'UPDATE', '{messages,lanes}'), ('d', 'DELETE', '{messages}')) c (code, command, tables),
    LATERAL (
        SELECT bool_or(polpermissive AND plain) AS open, bool_or(NOT polpermissive AND NOT plain) AS narrow
        FROM pg_policy, LATERAL (SELECT coalesce(pg_get_expr(polqual, polrelid), CASE c.code WHEN 'a' THEN 'true' ELSE '' END) = 'true'
            AND (c.code IN ('r', 'd') OR coalesce(pg_get_expr(polwithcheck, polrelid), 'true') = 'true') AS plain) judged
        WHERE polrelid = t.oid AND polcmd::text IN ('*', c.code)
          AND EXISTS (SELECT FROM unnest(polroles) role WHERE CASE role WHEN 0 THEN true ELSE pg_has_role(r.oid, role, 'USAGE') END)) p
    WHERE t.relrowsecurity AND t.relname = ANY (c.tables) AND (r.relays OR r.mine AND c.code = 'r' AND t.relname <> 'epoch')
      AND (t.relforcerowsecurity OR NOT pg_has_role(r.oid, t.relowner, 'USAGE')) AND (p.open IS NOT TRUE OR p.narrow)
)
SELECT format('row-level security on %s limits %s by role %I (policies: %s)', name, string_agg(command, ', ' ORDER BY command), rolname,
              coalesce((SELECT string_agg(quote_ident(polname), ', ' ORDER BY polname) FROM pg_policy WHERE polrelid = b.oid), 'none')),
       -- No policy outweighs a restrictive one.
       CASE WHEN bool_or(narrow) THEN format('ALTER TABLE %s DISABLE ROW LEVEL SECURITY;', name)
            ELSE format('CREATE POLICY %I ON %s%s TO %I USING (true);', left('all_rows_' || rolname, 63), name,
                        CASE WHEN NOT relays THEN ' FOR SELECT' END, rolname) END,
       relays AND bool_or(command <> 'DELETE'), NOT relays
FROM barred b GROUP BY oid, name, rolname, relays
UNION ALL
SELECT format('the sequence has %s, which breaks key order', setting), format('ALTER TABLE %s ALTER seq SET %s;%s', name, mended, afterwards), true, false
FROM messages, pg_sequence, LATERAL (VALUES
    (seqcache <> 1, 'CACHE ' || seqcache, 'CACHE 1', NULL), (seqcycle, 'CYCLE', 'NO CYCLE', NULL),
    (seqincrement < 0, 'INCREMENT BY ' || seqincrement, 'INCREMENT BY 1', ' ' || $2::text)) s (wrong, setting, mended, afterwards)
WHERE seqrelid = 'outbox.messages_seq_seq'::regclass AND wrong
UNION ALL
-- The bits mean: before, for each row, and on DELETE or UPDATE.
SELECT format('the trigger %I on %s can undo the relay''s marks', tgname, name), format('ALTER TABLE %s DISABLE TRIGGER %I;', name, tgname), false, false
FROM messages m JOIN pg_trigger ON tgrelid = m.oid WHERE tgtype & 3 = 3 AND tgtype & 24 <> 0 AND tgenabled IN ('O', 'A')
UNION ALL
-- Before, for each row, on INSERT, and later in the order of names than the trigger that sets the lane.
SELECT format('the trigger %I on %s fires after "~admit" has set the lane, so a key that it sets loses its order', tgname, name),
       format('ALTER TRIGGER %I ON %s RENAME TO %I;', tgname, name, ('zz_' || tgname)::name), false, false
FROM messages m JOIN pg_trigger ON tgrelid = m.oid WHERE tgtype & 7 = 7 AND tgname > '~admit' AND tgenabled <> 'D'
UNION ALL
SELECT format('the rule %I on %s can divert writes', rulename, name), format('ALTER TABLE %s DISABLE RULE %I;', name, rulename), false, false
FROM messages m JOIN pg_rewrite ON ev_class = m.oid WHERE ev_enabled IN ('O', 'A')
ORDER BY 3 DESC, 1
