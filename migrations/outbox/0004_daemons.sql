-- A daemon that serves many outboxes keeps no connection for each, so it leaves a
-- number here, which its connections to the server carry in their name.
--
-- Where rows are sent in the broker's transactions, lane -2 has the number of the relay that
-- holds the destination, when it last made progress, how many transactions' rows are marked,
-- and when the record of one was last found missing.
--
-- A lane also has the cause, message and time of its last publish with an unknown outcome.
DO $$
BEGIN
    -- Only relays use this table, and one of their claims lasts about a tenth of a second.
    SET LOCAL lock_timeout = '1s';
    ALTER TABLE outbox.lanes ADD daemons integer[],
        ADD holder bigint, ADD renewed_at timestamptz, ADD receipts bigint, ADD repeated_at timestamptz,
        ADD outage text, ADD outage_id uuid, ADD outage_at timestamptz;

    ALTER TABLE outbox.schema_migrations ALTER version SET DEFAULT 4;
    INSERT INTO outbox.schema_migrations DEFAULT VALUES;
END
$$;
