-- The inbox: one effect for each message. It needs nothing of the outbox.
-- docs/inbox.md explains it.

-- CREATE SCHEMA IF NOT EXISTS needs the right to create schemas even when it
-- does nothing, and the owner of a schema made beforehand may not have it.
DO $$
BEGIN
    IF to_regnamespace('inbox') IS NULL THEN
        CREATE SCHEMA inbox;
    END IF;
END
$$;

CREATE TABLE inbox.schema_migrations (
    version integer PRIMARY KEY
);

CREATE TABLE inbox.settings (
    only_row        boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- How long a claim is kept: twice the outbox's default.
    retention       interval NOT NULL DEFAULT '14 days' CHECK (retention > '0'),
    -- Claims up to this time may be gone, even if retention is raised later.
    expired_through timestamptz NOT NULL DEFAULT '-infinity'
);
INSERT INTO inbox.settings DEFAULT VALUES;

CREATE TABLE inbox.claims (
    consumer    text COLLATE "C" NOT NULL,
    message_id  text COLLATE "C" NOT NULL,
    -- Never before the message's own time, so that a producer's fast clock
    -- cannot make a claim expire while its message still looks young.
    claimed_at  timestamptz NOT NULL DEFAULT now(),
    body_sha256 bytea,
    PRIMARY KEY (message_id, consumer)
) WITH (autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = off);

CREATE INDEX claims_age ON inbox.claims (claimed_at);

CREATE FUNCTION inbox.claim(consumer text, message_id text, body_sha256 text, message_time timestamptz DEFAULT NULL)
RETURNS boolean
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    digest bytea := decode(body_sha256, 'hex');
BEGIN
    IF coalesce(consumer, '') = '' OR octet_length(consumer) > 255 THEN
        RAISE EXCEPTION 'inbox: consumer must have 1 to 255 bytes' USING ERRCODE = 'invalid_parameter_value';
    ELSIF coalesce(btrim(message_id), '') = '' THEN
        RAISE EXCEPTION 'inbox: the message has no id' USING ERRCODE = 'IB001';
    ELSIF octet_length(message_id) > 1024 THEN
        RAISE EXCEPTION 'inbox: the message id has % bytes, over the limit of 1024', octet_length(message_id) USING ERRCODE = 'IB001';
    ELSIF octet_length(digest) <> 32 THEN
        RAISE EXCEPTION 'inbox: body_sha256 must be 64 hex digits' USING ERRCODE = 'invalid_parameter_value';
    END IF;

    -- The acknowledgement follows the commit, so a crash must not undo that.
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;

    -- This waits for a rival transaction, and wins only if that rolls back.
    INSERT INTO inbox.claims (consumer, message_id, claimed_at, body_sha256)
    VALUES (consumer, message_id, greatest(now(), message_time), digest)
    ON CONFLICT DO NOTHING;

    IF NOT FOUND THEN
        IF digest IS NOT NULL AND EXISTS (
            SELECT FROM inbox.claims c WHERE c.message_id = message_id AND c.consumer = consumer AND c.body_sha256 <> digest
        ) THEN
            RAISE EXCEPTION 'inbox: message % came before with a different body', message_id USING ERRCODE = 'IB002';
        END IF;
        RETURN false;
    END IF;

    -- After the insert, so that a claim which expired just before it is covered.
    IF message_time IS NOT NULL AND EXISTS (
        SELECT FROM inbox.settings s WHERE message_time <= greatest(clock_timestamp() - s.retention, s.expired_through)
    ) THEN
        RAISE EXCEPTION 'inbox: message % is from %, older than the claims that are kept, and may have run before',
            message_id, message_time USING ERRCODE = 'IB003';
    END IF;
    RETURN true;
END
$$;

CREATE FUNCTION inbox.claim(consumer text, message_id text) RETURNS boolean
LANGUAGE sql
RETURN inbox.claim(consumer, message_id, NULL::text);

CREATE FUNCTION inbox.idempotency_key(consumer text, message_id text) RETURNS text
LANGUAGE sql STABLE
RETURN encode(sha256(convert_to(consumer, 'UTF8') || decode('00', 'hex') || convert_to(message_id, 'UTF8')), 'hex');

-- Deletes one batch of old claims and returns how many. Call it, each time in
-- a transaction of its own, until it returns less than batch_size.
CREATE FUNCTION inbox.expire(batch_size integer DEFAULT 1000) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    cutoff  timestamptz := (SELECT now() - retention FROM inbox.settings);
    deleted integer;
    latest  timestamptz;
BEGIN
    IF batch_size IS NULL OR batch_size < 1 THEN
        RAISE EXCEPTION 'inbox: batch_size must be at least 1' USING ERRCODE = 'invalid_parameter_value';
    ELSIF NOT pg_try_advisory_xact_lock(1768841839, 1) THEN -- "inbo"
        RETURN 0; -- someone else is at it
    END IF;
    -- A parked copy can be retried at any age, so its claim stays. OFFSET 0
    -- keeps this a walk of the oldest claims, and not a join of both tables.
    WITH gone AS (
        DELETE FROM inbox.claims WHERE claimed_at < cutoff AND ctid = ANY (ARRAY(
            SELECT c.ctid FROM inbox.claims c
            WHERE c.claimed_at < cutoff AND NOT EXISTS (
                SELECT FROM inbox.parked p WHERE p.message_id = c.message_id AND p.consumer = c.consumer OFFSET 0)
            ORDER BY c.claimed_at LIMIT batch_size))
        RETURNING claimed_at
    )
    SELECT count(*), max(claimed_at) INTO deleted, latest FROM gone;
    UPDATE inbox.settings SET expired_through = latest WHERE expired_through < latest;
    RETURN deleted;
END
$$;

-- Messages that were acknowledged to the broker but have had no effect yet.
CREATE TABLE inbox.parked (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    consumer     text COLLATE "C" NOT NULL,
    reason       text NOT NULL CHECK (reason IN ('failed', 'crashed', 'waiting', 'no_id', 'corrupt', 'conflict', 'too_old')),
    error        text,
    attempts     integer NOT NULL DEFAULT 0,
    parked_at    timestamptz NOT NULL DEFAULT now(),
    -- When a consumer may next run it. NULL leaves it for an operator.
    run_after    timestamptz,

    message_id   text COLLATE "C",
    -- What it is claimed under when it runs. NULL means 'parked-' and its id,
    -- for a message that has no id or whose id another body has taken.
    claim_id     text COLLATE "C",
    topic        text,
    key          bytea,
    type         text,
    content_type text,
    -- Strings, or {"base64": "..."} for a value that is not text.
    headers      jsonb,
    body         bytea
);

-- Digests, because keys and bodies can be longer than an index entry.
CREATE UNIQUE INDEX parked_once ON inbox.parked (message_id, consumer, sha256(coalesce(body, '')));
CREATE INDEX parked_by_key ON inbox.parked (consumer, sha256(key), id);
CREATE INDEX parked_runnable ON inbox.parked (consumer, id) WHERE run_after IS NOT NULL;

-- Messages that came again and whose handler has started but not ended. A row
-- that keeps counting up is a message that kills its consumer.
CREATE TABLE inbox.starts (
    consumer   text COLLATE "C" NOT NULL,
    message_id text COLLATE "C" NOT NULL,
    count      integer NOT NULL DEFAULT 1,
    started_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (message_id, consumer)
);

-- Parks a message, once however often it comes. Commit before acknowledging.
CREATE FUNCTION inbox.park(
    consumer text, reason text, error text DEFAULT NULL, message_id text DEFAULT NULL, body bytea DEFAULT NULL,
    key bytea DEFAULT NULL, topic text DEFAULT NULL, headers jsonb DEFAULT NULL, type text DEFAULT NULL,
    content_type text DEFAULT NULL, attempts integer DEFAULT 0
) RETURNS void
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    digest bytea := sha256(coalesce(body, ''));
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    IF btrim(message_id) = '' OR octet_length(message_id) > 1024 THEN
        message_id := NULL;
    END IF;
    DELETE FROM inbox.starts s WHERE s.message_id = message_id AND s.consumer = consumer;
    -- A rival ran it meanwhile, or a commit that seemed to fail did not.
    IF reason IN ('failed', 'crashed') AND EXISTS (
        SELECT FROM inbox.claims c
        WHERE c.message_id = message_id AND c.consumer = consumer AND coalesce(c.body_sha256, digest) = digest
    ) THEN
        RETURN;
    END IF;
    -- A copy that passed the checks takes the place of one that did not.
    IF reason = 'waiting' THEN
        UPDATE inbox.parked p SET reason = reason, error = left(error, 8000), headers = headers, run_after = now()
        WHERE p.message_id = message_id AND p.consumer = consumer AND sha256(coalesce(p.body, '')) = digest
          AND p.reason IN ('too_old', 'corrupt') AND p.run_after IS NULL;
    END IF;
    INSERT INTO inbox.parked (consumer, reason, error, attempts, run_after, message_id, claim_id,
                              topic, key, type, content_type, headers, body)
    VALUES (consumer, reason, left(error, 8000), attempts, CASE WHEN reason = 'waiting' THEN now() END,
            message_id, CASE WHEN reason <> 'conflict' THEN message_id END,
            topic, key, type, content_type, headers, body)
    ON CONFLICT DO NOTHING;
END
$$;

-- Whether a message of this key has to wait behind a parked one.
CREATE FUNCTION inbox.is_blocked(consumer text, key bytea) RETURNS boolean
LANGUAGE plpgsql STRICT AS $$
#variable_conflict use_variable
BEGIN
    RETURN EXISTS (SELECT FROM inbox.parked p WHERE p.consumer = consumer AND sha256(p.key) = sha256(key));
END
$$;

-- Leases the consumer's next parked message that may run, and counts the
-- attempt, so that a crash counts too. Commit; then claim its claim_id, run it
-- and delete its row in one transaction. Passing the last id as after keeps a
-- round of calls from walking the same blocked rows again.
CREATE FUNCTION inbox.lease_parked(consumer text, lease interval, in_order boolean DEFAULT true, after bigint DEFAULT 0)
RETURNS SETOF inbox.parked
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY
    UPDATE inbox.parked leased
    SET run_after = now() + lease, attempts = leased.attempts + 1, claim_id = coalesce(leased.claim_id, 'parked-' || leased.id)
    WHERE leased.id = (
        SELECT p.id FROM inbox.parked p
        WHERE p.consumer = consumer AND p.id > after AND p.run_after <= now()
          AND (NOT in_order OR p.key IS NULL OR p.id = (
              SELECT first.id FROM inbox.parked first WHERE first.consumer = consumer AND sha256(first.key) = sha256(p.key)
              ORDER BY first.id LIMIT 1))
        ORDER BY p.id LIMIT 1 FOR UPDATE OF p SKIP LOCKED)
    RETURNING leased.*;
END
$$;

INSERT INTO inbox.schema_migrations (version) VALUES (1);
