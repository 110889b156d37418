-- What keeps vacuum from removing sent rows: a snapshot in this database, a
-- transaction id in any, or a standby's feedback. Autovacuum has no user.
-- A query's text stays out, since it may hold secrets.
SELECT what, fix, coalesce(clock_timestamp() - since, '0'), age FROM (
    SELECT format('session %s of role %I (%s)', pid, usename, coalesce(nullif(application_name, ''), 'unnamed')) AS what,
           format('Let it finish, or end it: SELECT pg_terminate_backend(%s);', pid) AS fix,
           xact_start AS since, greatest(age(backend_xmin), age(backend_xid)) AS age
    FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND usename IS NOT NULL
      AND (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL AND coalesce(datname = current_database(), true))
    UNION ALL
    SELECT format('prepared transaction %L', gid),
           format('Ask its owner, then in database %I run COMMIT PREPARED %2$L; or ROLLBACK PREPARED %2$L;', database, gid),
           prepared, age(transaction)
    FROM pg_prepared_xacts
    UNION ALL
    SELECT format('replication slot %s', slot_name),
           format('Let its standby catch up. If that is gone: SELECT pg_drop_replication_slot(%L);', slot_name), NULL, age(xmin)
    FROM pg_replication_slots WHERE xmin IS NOT NULL
) holders
WHERE since < clock_timestamp() - $1::bigint * interval '1 ms' OR age > $2::bigint
ORDER BY age DESC LIMIT 5
