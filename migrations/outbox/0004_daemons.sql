-- A daemon that serves many outboxes keeps no connection for each, so it leaves a
-- number here, which its connections to the server carry in their name.
DO $$
BEGIN
    -- Only relays use this table, and one of their claims lasts about a tenth of a second.
    SET LOCAL lock_timeout = '1s';
    ALTER TABLE outbox.lanes ADD daemons integer[];

    ALTER TABLE outbox.schema_migrations ALTER version SET DEFAULT 4;
    INSERT INTO outbox.schema_migrations DEFAULT VALUES;
END
$$;
