-- A consumer's grants that this role lacks in the schema $1, as in docs/inbox.md, each as it would follow GRANT.
SELECT format('USAGE ON SCHEMA %I TO %I', nspname, current_user) FROM pg_namespace WHERE nspname = $1::text AND NOT has_schema_privilege(oid, 'USAGE')
UNION ALL (
    SELECT format('%s ON %I.%s TO %I', string_agg(privilege, ', '), $1::text, name, current_user)
    FROM (VALUES ('schema_migrations', 'SELECT'), ('settings', 'SELECT'), ('claims', 'SELECT INSERT DELETE'),
                 ('parked', 'SELECT INSERT UPDATE DELETE'), ('starts', 'SELECT INSERT UPDATE DELETE'),
                 ('ready', 'SELECT INSERT UPDATE DELETE'), ('policies', 'SELECT INSERT UPDATE')) needed (name, privileges)
    JOIN pg_class c ON relname = name AND relnamespace = to_regnamespace(quote_ident($1::text)),
         unnest(string_to_array(privileges, ' ')) privilege
    WHERE NOT has_table_privilege(c.oid, privilege)
    GROUP BY name ORDER BY name)
UNION ALL
SELECT format('UPDATE (expired_through) ON %I.settings TO %I', $1::text, current_user) FROM pg_class
WHERE relname = 'settings' AND relnamespace = to_regnamespace(quote_ident($1::text)) AND NOT has_any_column_privilege(oid, 'UPDATE')
