-- Ends this role's claims and doorbells that have outlasted their limit. Each carries
-- that limit in its name, so relays with different settings judge each other fairly.
WITH overdue AS MATERIALIZED (
    SELECT pid FROM pg_stat_activity, regexp_match(application_name, '^outbox-relay (claim|doorbell) ([0-9]{1,9})ms$') name
    WHERE datname = current_database() AND usename = session_user
      AND CASE name[1] WHEN 'claim' THEN xact_start ELSE query_start END < now() - name[2]::int * interval '1.05 ms'
)
SELECT count(*) FILTER (WHERE pg_terminate_backend(pid)) FROM overdue
