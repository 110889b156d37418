-- The relay's grants that this role lacks in the schema $1, as in docs/schema.md. Objects are found in the catalog,
-- since looking them up by name needs one of the grants.
SELECT format('USAGE ON SCHEMA %I', nspname) FROM pg_namespace WHERE nspname = $1::text AND NOT has_schema_privilege(oid, 'USAGE')
UNION ALL (
    SELECT format('%s ON %I.%s', string_agg(privilege, ', '), $1::text, name)
    FROM (VALUES ('messages', 'SELECT UPDATE DELETE'), ('lanes', 'SELECT INSERT UPDATE'), ('epoch', 'SELECT INSERT'),
                 ('pauses', 'SELECT'), ('actions', 'SELECT'),
                 ('schema_migrations', 'SELECT'), ('messages_seq_seq', 'SELECT')) needed (name, privileges)
    JOIN pg_class c ON relname = name AND relnamespace = to_regnamespace(quote_ident($1::text)),
         unnest(string_to_array(privileges, ' ')) privilege
    WHERE NOT has_table_privilege(c.oid, privilege)
    GROUP BY name ORDER BY name)
