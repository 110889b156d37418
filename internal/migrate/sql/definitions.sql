-- A script that makes the functions and triggers of the schema $1 again. Each trigger stays on or off as it
-- is in the schema $2. derive_id names no schema, and is left alone because it holds the namespace.
SELECT string_agg(sql, E';\n' ORDER BY step, oid) FROM (
    SELECT 1, oid, pg_get_functiondef(oid)
                   || CASE WHEN prosecdef AND NOT has_function_privilege('public', oid, 'EXECUTE')
                           THEN format('; REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', oid::regprocedure) ELSE '' END
    FROM pg_proc WHERE pronamespace = quote_ident($1)::regnamespace AND proname <> 'derive_id'
    UNION ALL
    SELECT 2, t.oid, format('CREATE OR REPLACE %s; ALTER TABLE %I.%I %s TRIGGER %I', substr(pg_get_triggerdef(t.oid), 8), $1, relname,
        CASE old.tgenabled WHEN 'D' THEN 'DISABLE' WHEN 'R' THEN 'ENABLE REPLICA'
             ELSE CASE t.tgenabled WHEN 'A' THEN 'ENABLE ALWAYS' ELSE 'ENABLE' END END, t.tgname)
    FROM pg_class c JOIN pg_trigger t ON t.tgrelid = c.oid
    LEFT JOIN pg_trigger old ON old.tgrelid = to_regclass(format('%I.%I', $2::text, relname)) AND old.tgname = t.tgname
    WHERE relnamespace = quote_ident($1)::regnamespace) steps (step, oid, sql)
