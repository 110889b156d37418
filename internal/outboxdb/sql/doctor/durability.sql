-- The columns of Durability, for the schema $1.
-- Neon runs without fsync, since a commit waits for its own storage service instead.
SELECT current_setting('fsync')::bool OR neon, current_setting('full_page_writes')::bool OR neon,
       (SELECT setting = 'off' AND source NOT IN ('global', 'database', 'user', 'database user')
        FROM pg_settings WHERE name = 'synchronous_commit'),
       EXISTS (SELECT FROM pg_class WHERE relname = 'messages' AND relnamespace = to_regnamespace(quote_ident($1)) AND relpersistence = 'u'),
       -- A physical standby's connection has no database.
       EXISTS (SELECT FROM pg_stat_replication JOIN pg_stat_activity USING (pid) WHERE datid IS NULL)
           AND (current_setting('synchronous_standby_names') = '' OR current_setting('synchronous_commit') = 'local'),
       -- Writers commit under roles of their own, so every role's setting counts.
       ARRAY(SELECT CASE WHEN setrole = 0 AND setdatabase <> 0 THEN 'DATABASE ' || quote_ident(current_database())
                         ELSE 'ROLE ' || CASE WHEN setrole = 0 THEN 'ALL' ELSE setrole::regrole::text END
                              || CASE WHEN setdatabase = 0 THEN '' ELSE ' IN DATABASE ' || quote_ident(current_database()) END END
             FROM pg_db_role_setting, unnest(setconfig) setting
             WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
               AND setting ~* '^synchronous_commit=(off|false|no|0)$'
             ORDER BY 1 LIMIT 10)
FROM (SELECT coalesce(current_setting('neon.tenant_id', true), '') <> '' AS neon) host
