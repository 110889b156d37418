-- How messages get from a broker into inbox.parked: all of them from `relay receive`,
-- and those that keep failing from a Go consumer.

-- inbox.park for a consumer that reads the broker itself, and whose attempts there
-- count as the first of the policy's. False means that the policy allows no other.
CREATE FUNCTION inbox.park_for_retry(
    consumer text, error text, message_id text, body bytea, key bytea, topic text, headers jsonb, type text, content_type text, attempts integer
) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    wait interval := inbox.retry_wait(consumer, 1);
BEGIN
    PERFORM inbox.park(consumer, 'failed', error, message_id, body, key, topic, headers, type, content_type, attempts);
    -- A copy that was there before keeps its state.
    PERFORM inbox.repark(p.id, NULL, NULL, NULL, wait) FROM inbox.parked p
    WHERE p.message_id = message_id AND (p.consumer = consumer AND p.parked_at = now() AND p.run_after IS NULL AND p.reason = 'failed') IS TRUE;
    RETURN wait IS NOT NULL;
END
$$;

-- Stores a delivery for inbox.take. Commit before acknowledging. It returns
-- 'waiting', 'duplicate', or the reason for which it has parked the message.
-- A caller that found it damaged gives that reason, 'corrupt' or 'no_id', and an error.
CREATE FUNCTION inbox.receive(
    consumer text, message_id text, body bytea DEFAULT NULL, key bytea DEFAULT NULL, topic text DEFAULT NULL,
    headers jsonb DEFAULT NULL, type text DEFAULT NULL, content_type text DEFAULT NULL,
    message_time timestamptz DEFAULT NULL, reason text DEFAULT NULL, error text DEFAULT NULL
) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    digest  bytea := sha256(coalesce(body, ''));
    unsound boolean;
    earlier bytea;
BEGIN
    PERFORM inbox.require_consumer(consumer), inbox.require_every_row('inbox.parked', 'inbox.claims', 'inbox.settings');
    -- A consumer's receivers take turns, so that its messages commit in the order of their ids.
    PERFORM pg_advisory_xact_lock(1768841840, hashtext(consumer));
    IF reason IS NULL AND (coalesce(btrim(message_id), '') = '' OR octet_length(message_id) > 1024) THEN
        reason := 'no_id';
        error := 'the message has no id of 1 to 1024 bytes';
    END IF;

    -- The stored copy first and its claim second, since a handler turns the one into
    -- the other. Plain reads, because an insert would wait for that handler.
    SELECT p.reason IN ('too_old', 'corrupt') AND p.run_after IS NULL INTO unsound FROM inbox.parked p
    WHERE p.message_id = message_id AND (p.consumer = consumer AND sha256(coalesce(p.body, '')) = digest) IS TRUE;
    IF NOT unsound THEN
        RETURN 'duplicate';
    ELSIF reason IS NULL THEN
        SELECT c.body_sha256 INTO earlier FROM inbox.claims c WHERE c.message_id = message_id AND c.consumer = consumer;
        IF FOUND AND coalesce(earlier, digest) = digest THEN
            RETURN 'duplicate';
        ELSIF FOUND THEN
            reason := 'conflict';
            error := 'its id came before with a different body';
        ELSIF message_time <= coalesce((SELECT greatest(clock_timestamp() - s.retention, s.expired_through) FROM inbox.settings s),
                                       clock_timestamp() - interval '14 days') THEN
            reason := 'too_old';
            error := format('it is from %s, older than the claims that are kept, and may have run before', message_time);
        END IF;
    END IF;
    IF unsound AND reason IS NOT NULL THEN
        RETURN 'duplicate';
    END IF;

    PERFORM inbox.park(consumer, coalesce(reason, 'waiting'), error, message_id, body, key, topic, headers, type, content_type);
    IF message_time > clock_timestamp() THEN
        UPDATE inbox.parked p SET future_time = message_time
        WHERE p.message_id = message_id AND (p.consumer = consumer AND sha256(coalesce(p.body, '')) = digest) IS TRUE;
    END IF;
    RETURN coalesce(reason, 'waiting');
END
$$;

GRANT EXECUTE ON FUNCTION inbox.park_for_retry, inbox.receive TO PUBLIC;

ALTER TABLE inbox.schema_migrations ALTER version SET DEFAULT 5;
INSERT INTO inbox.schema_migrations DEFAULT VALUES;
