-- What can hide or skip rows in the schema $1, as far as the catalog tells any role.
-- Row-level security is listed where it may bind another role; Refusal covers this one.
WITH tables AS (
    SELECT c.*, format('%I.%I', nspname, relname) AS name
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = $1 AND relname IN ('claims', 'parked', 'settings', 'starts', 'ready', 'policies'))
SELECT format('row-level security can hide rows of %s from a consumer', name), format('ALTER TABLE %s DISABLE ROW LEVEL SECURITY;', name)
FROM tables t
WHERE relrowsecurity AND (relforcerowsecurity OR EXISTS (SELECT FROM aclexplode(relacl) WHERE grantee <> relowner))
  AND (SELECT bool_and(polpermissive) AND bool_or(polcmd = '*' AND pg_get_expr(polqual, polrelid) = 'true')
       FROM pg_policy WHERE polrelid = t.oid) IS NOT TRUE
UNION ALL
SELECT format('the trigger %I can skip writes to %s', tgname, name), format('ALTER TABLE %s DISABLE TRIGGER %I;', name, tgname)
FROM tables t JOIN pg_trigger ON tgrelid = t.oid
WHERE tgtype & 3 = 3 AND tgenabled IN ('O', 'A') -- BEFORE, FOR EACH ROW
  AND (relname, tgname) <> ('settings', 'replace_seeded') -- the inbox's own, which skips nothing
UNION ALL
SELECT format('the rule %I can skip writes to %s', rulename, name), format('ALTER TABLE %s DISABLE RULE %I;', name, rulename)
FROM tables t JOIN pg_rewrite ON ev_class = t.oid
WHERE is_instead AND ev_enabled IN ('O', 'A')
ORDER BY 1
