-- The tables of which row-level security may hide rows from this role. Only a policy of plain "true" is known not to.
SELECT t::text FROM unnest(ARRAY['outbox.messages', 'outbox.actions', 'outbox.lanes']::regclass[]) t
WHERE row_security_active(t) AND EXISTS (
    SELECT FROM unnest('{r,w}'::text[]) command WHERE (
        SELECT bool_or(polpermissive AND plain) AND bool_and(polpermissive OR plain)
        FROM pg_policy, LATERAL (SELECT coalesce(pg_get_expr(polqual, polrelid) = 'true', false)) p (plain)
        WHERE polrelid = t AND polcmd::text IN ('*', command)
          AND EXISTS (SELECT FROM unnest(polroles) role WHERE CASE role WHEN 0 THEN true ELSE pg_has_role(role, 'USAGE') END)
    ) IS NOT TRUE)
