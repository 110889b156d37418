-- The consumer's API for any language: take, finish and fail. docs/consuming.md
-- explains it. This file takes no lock that a consumer waits for until its last
-- statements, so the walk of inbox.parked is here and not beside the triggers.

DO $$
BEGIN
    PERFORM inbox.rescue(consumer) FROM (SELECT DISTINCT consumer FROM inbox.parked) consumers;
END
$$;

-- A consumer without a row, and any NULL, has the default.
CREATE TABLE inbox.policies (
    consumer     text COLLATE "C" PRIMARY KEY,
    max_attempts integer,
    retry_min    interval,
    retry_max    interval
);

CREATE FUNCTION inbox.require_consumer(consumer text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(consumer, '') = '' OR octet_length(consumer) > 255 THEN
        RAISE EXCEPTION 'inbox: consumer must have 1 to 255 bytes' USING ERRCODE = 'invalid_parameter_value';
    END IF;
END
$$;

-- Sets a consumer's retry policy. What is left out stays as it is.
CREATE FUNCTION inbox.configure(consumer text, max_attempts integer DEFAULT NULL, retry_min interval DEFAULT NULL, retry_max interval DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    PERFORM inbox.require_consumer(consumer), inbox.require_every_row('inbox.policies');
    IF max_attempts < 1 THEN
        RAISE EXCEPTION 'inbox: max_attempts must be at least 1' USING ERRCODE = 'invalid_parameter_value';
    ELSIF least(retry_min, retry_max) < '0' OR greatest(retry_min, retry_max) > '30 days' THEN
        RAISE EXCEPTION 'inbox: retry_min and retry_max must be from 0 to 30 days' USING ERRCODE = 'invalid_parameter_value';
    ELSIF retry_max < retry_min THEN
        RAISE EXCEPTION 'inbox: retry_max must be at least retry_min' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    INSERT INTO inbox.policies AS p VALUES (consumer, max_attempts, retry_min, retry_max)
    ON CONFLICT ON CONSTRAINT policies_pkey DO UPDATE SET
        max_attempts = coalesce(max_attempts, p.max_attempts),
        retry_min = coalesce(retry_min, p.retry_min),
        retry_max = coalesce(retry_max, CASE WHEN p.retry_max < retry_min THEN retry_min ELSE p.retry_max END);
    IF NOT FOUND THEN
        PERFORM inbox.raise_skipped('INSERT', 'inbox.policies');
    END IF;
END
$$;

-- The wait after a message's nth attempt has failed, or NULL if that was its last.
-- The defaults span about an hour. Up to a tenth is taken off, to spread retries.
-- It runs as the owner, since consumers of version 1 have no grant on inbox.policies.
CREATE FUNCTION inbox.retry_wait(consumer text, attempts integer) RETURNS interval
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    policy   inbox.policies;
    shortest interval;
BEGIN
    PERFORM inbox.require_every_row('inbox.policies');
    SELECT * INTO policy FROM inbox.policies p WHERE p.consumer = consumer;
    IF attempts >= coalesce(policy.max_attempts, 20) THEN
        RETURN NULL;
    END IF;
    shortest := coalesce(policy.retry_min, '1 second');
    RETURN make_interval(secs => (1 - random() / 10) * least(
        extract(epoch FROM shortest) * 2 ^ least(greatest(attempts - 1, 0), 50),
        extract(epoch FROM coalesce(policy.retry_max, greatest(shortest, '5 minutes')))));
END
$$;

-- The digest to claim a message with. A damaged body has none, or a sound copy
-- that came later would differ from the claim and be parked as a conflict.
CREATE FUNCTION inbox.claim_digest(headers jsonb, body bytea) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    digest text := encode(sha256(coalesce(body, '')), 'hex');
BEGIN
    RETURN CASE WHEN coalesce(lower(btrim(headers ->> 'outbox-sha256', E' \t\r\n')), digest) = digest THEN digest END;
END
$$;

-- Where the consumer's first entries that are due lie, by turn and by time.
--
-- Deleted entries stay in the indexes until a vacuum, and under an old snapshot
-- for longer. So each connection remembers how far it has found nothing, and
-- starts there. Only a transaction that was running at the last look can have
-- added an entry below that, and each of those is looked up. Rows that were
-- copied from another server follow no such rule, so it starts over each minute.
CREATE FUNCTION inbox.find_front(consumer text, at timestamptz, OUT writer xid8, OUT id bigint, OUT due timestamptz)
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    setting   text := 'inbox.front_' || encode(substr(sha256(convert_to(consumer, 'UTF8')), 1, 16), 'hex');
    last      jsonb := nullif(current_setting(setting, true), '')::jsonb;
    seen      pg_snapshot;
    low       xid8;
    low_id    bigint;
    low_due   timestamptz;
    running   xid8[];
BEGIN
    IF (at - (last ->> 4)::timestamptz BETWEEN '0' AND '1 minute') IS NOT TRUE THEN
        last := jsonb_build_array('0', 0, '-infinity', '{}', at);
    END IF;
    low := last ->> 0;
    low_id := last ->> 1;
    low_due := last ->> 2;
    running := last ->> 3;

    SELECT pg_current_snapshot(), front.writer, front.id, (
        SELECT r.due FROM inbox.ready r WHERE r.consumer = consumer AND r.due BETWEEN low_due AND at ORDER BY r.due LIMIT 1)
    INTO seen, writer, id, due
    FROM (SELECT) one LEFT JOIN (
        (SELECT r.writer, r.id FROM unnest(running) was_running, LATERAL (
            SELECT r.writer, r.id FROM inbox.ready r
            WHERE r.consumer = consumer AND r.writer BETWEEN was_running AND was_running AND (r.due > at) IS NOT TRUE
            ORDER BY r.writer, r.id LIMIT 1) r
         WHERE was_running <= low)
        UNION ALL
        (SELECT r.writer, r.id FROM inbox.ready r
         WHERE r.consumer = consumer AND (r.writer, r.id) >= (low, low_id) AND (r.due > at) IS NOT TRUE
         ORDER BY r.writer, r.id LIMIT 1)
        ORDER BY 1, 2 LIMIT 1) front ON true;

    PERFORM set_config(setting, jsonb_build_array(
        least(writer, pg_snapshot_xmax(seen))::text, CASE WHEN writer < pg_snapshot_xmax(seen) THEN id ELSE 0 END, coalesce(due, at),
        array_remove(ARRAY(SELECT pg_snapshot_xip(seen)) || pg_current_xact_id_if_assigned(), NULL)::text, last -> 4)::text, false);
END
$$;

-- The step of inbox.take for a locked message that is due and first in its key.
-- It returns NULL if it has dropped or parked the message instead.
CREATE FUNCTION inbox.start_attempt(locked tid, lease interval) RETURNS inbox.parked
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    m       inbox.parked;
    earlier bytea;
    claimed boolean;
    lapsed  CONSTANT text := 'the lease ran out: the worker died, or took longer than that';
BEGIN
    SELECT * INTO m FROM inbox.parked p WHERE p.ctid = locked;
    m.claim_id := coalesce(m.claim_id, 'parked-' || m.id);
    SELECT c.body_sha256 INTO earlier FROM inbox.claims c WHERE c.message_id = m.claim_id AND c.consumer = m.consumer;
    claimed := FOUND;

    IF claimed AND encode(earlier, 'hex') <> inbox.claim_digest(m.headers, m.body) THEN
        UPDATE inbox.parked p SET reason = 'conflict', error = 'its id came before with a different body',
            run_after = NULL, receipt = NULL, claim_id = NULL WHERE p.ctid = locked;
    ELSIF claimed THEN
        DELETE FROM inbox.parked p WHERE p.ctid = locked;
    ELSIF m.receipt IS NOT NULL AND m.attempts > 0 AND inbox.retry_wait(m.consumer, m.attempts) IS NULL THEN
        UPDATE inbox.parked p SET reason = 'crashed', error = lapsed, run_after = NULL, receipt = NULL WHERE p.ctid = locked;
    ELSE
        UPDATE inbox.parked p
        SET attempts = p.attempts + 1, run_after = clock_timestamp() + lease, receipt = gen_random_uuid(), claim_id = m.claim_id,
            reason = CASE WHEN p.receipt IS NULL THEN p.reason ELSE 'crashed' END,
            error = CASE WHEN p.receipt IS NULL THEN p.error ELSE lapsed END
        WHERE p.ctid = locked RETURNING p.* INTO m;
        IF FOUND THEN
            RETURN m;
        END IF;
    END IF;
    IF NOT FOUND THEN
        PERFORM inbox.raise_skipped('a write', 'inbox.parked');
    END IF;
    RETURN NULL;
END
$$;

-- Leases up to count messages that may run now, never two of one key, and counts
-- their attempts. Commit it at once: a rollback would undo the count. Retries that
-- are due come first, and then keys take turns. It waits for nobody.
CREATE FUNCTION inbox.take(consumer text, count integer DEFAULT 1, lease interval DEFAULT '30s')
RETURNS TABLE (receipt text, message_id text, topic text, key bytea, type text, content_type text,
               headers jsonb, body bytea, attempts integer, idempotency_key text)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
    at        timestamptz := clock_timestamp();
    front     record;
    entry     record;
    candidate bigint;
    locked    tid;
    run_after timestamptz;
    follows   boolean;
    put_back  bigint[] := '{}';
    m         inbox.parked;
BEGIN
    IF (octet_length(consumer) BETWEEN 1 AND 255 AND count BETWEEN 1 AND 10000 AND lease > '0' AND lease <= '24 hours') IS NOT TRUE THEN
        PERFORM inbox.require_consumer(consumer);
        RAISE EXCEPTION 'inbox: count must be from 1 to 10000, and lease more than 0 and at most 24 hours' USING ERRCODE = 'invalid_parameter_value';
    ELSIF row_security_active('inbox.parked'::regclass) OR row_security_active('inbox.ready'::regclass) OR row_security_active('inbox.claims'::regclass) THEN
        PERFORM inbox.require_every_row('inbox.parked', 'inbox.ready', 'inbox.claims');
    END IF;
    front := inbox.find_front(consumer, at);

    -- The bound ends a call that meets very many copies or stale entries.
    FOR step IN 1 .. count + 10000 LOOP
        IF front.due IS NOT NULL THEN
            SELECT r.ctid, r.* INTO entry FROM inbox.ready r WHERE r.consumer = consumer AND r.due BETWEEN front.due AND at
            ORDER BY r.due LIMIT 1 FOR UPDATE SKIP LOCKED;
            front.due := entry.due;
        END IF;
        IF front.due IS NULL THEN
            EXIT WHEN front.writer IS NULL;
            SELECT r.ctid, r.* INTO entry FROM inbox.ready r
            WHERE r.consumer = consumer AND (r.writer, r.id) >= (front.writer, front.id) AND (r.due > at OR r.id = ANY (put_back)) IS NOT TRUE
            ORDER BY r.writer, r.id LIMIT 1 FOR UPDATE SKIP LOCKED;
            EXIT WHEN NOT FOUND;
            front.writer := entry.writer;
            front.id := entry.id;
        END IF;
        DELETE FROM inbox.ready r WHERE r.ctid = entry.ctid;
        IF NOT FOUND THEN
            PERFORM inbox.raise_skipped('DELETE', 'inbox.ready');
        END IF;

        candidate := CASE WHEN entry.key_digest IS NULL THEN entry.id ELSE inbox.first_from(consumer, entry.key_digest, entry.id) END;
        SELECT p.ctid, p.run_after INTO locked, run_after FROM inbox.parked p
        WHERE p.id BETWEEN candidate AND candidate AND (p.consumer = consumer) IS TRUE ORDER BY p.id FOR UPDATE SKIP LOCKED;
        IF NOT FOUND THEN
            -- Somebody has it locked, and may roll back; or it is gone, and another may follow.
            IF entry.key_digest IS NOT NULL AND candidate IS NOT NULL OR EXISTS (
                SELECT FROM (SELECT p.consumer FROM inbox.parked p WHERE p.id BETWEEN candidate AND candidate ORDER BY p.id LIMIT 1) p
                WHERE p.consumer = consumer
            ) THEN
                PERFORM inbox.add_entry(candidate, consumer, entry.key_digest, NULL, entry.is_first);
                put_back := put_back || candidate;
            END IF;
            CONTINUE;
        END IF;
        CONTINUE WHEN run_after IS NULL;

        follows := CASE WHEN NOT entry.is_first AND entry.key_digest IS NOT NULL THEN inbox.hold_previous(consumer, entry.key_digest, candidate) END;
        CONTINUE WHEN follows;
        IF NOT follows OR run_after > at THEN
            PERFORM inbox.add_entry(candidate, consumer, entry.key_digest, run_after, entry.is_first);
            put_back := put_back || candidate;
            CONTINUE;
        END IF;

        m := inbox.start_attempt(locked, lease);
        CONTINUE WHEN m.id IS NULL;
        RETURN QUERY SELECT m.id || ':' || m.receipt, m.claim_id COLLATE "default", m.topic, m.key, m.type, m.content_type,
            coalesce(m.headers, '{}'), m.body, m.attempts, inbox.idempotency_key(consumer, m.claim_id);
        count := count - 1;
        EXIT WHEN count = 0;
    END LOOP;
END
$$;

-- The id in a receipt. What is no receipt matches no message, and is worth a warning.
CREATE FUNCTION inbox.receipt_id(receipt text) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    IF receipt ~ '^[0-9]{1,18}:' THEN
        RETURN split_part(receipt, ':', 1);
    END IF;
    RAISE WARNING 'inbox: that is not a receipt from inbox.take';
    RETURN NULL;
END
$$;

-- Call it in the handler's transaction, best before the work: from then on the
-- message is not given to another worker. False means that the lease is lost, so roll back.
CREATE FUNCTION inbox.finish(receipt text) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
    id     bigint := inbox.receipt_id(receipt);
    m      record;
    locked tid;
BEGIN
    IF row_security_active('inbox.parked'::regclass) THEN
        PERFORM inbox.require_every_row('inbox.parked');
    END IF;
    SELECT p.consumer, p.claim_id, inbox.claim_digest(p.headers, p.body) AS digest, p.future_time INTO m FROM inbox.parked p
    WHERE p.id BETWEEN id AND id AND (p.id || ':' || p.receipt = receipt) IS TRUE ORDER BY p.id;
    IF NOT FOUND THEN
        RETURN false;
    END IF;

    -- The claim and then the row, as every consumer and `relay inbox discard` lock them.
    IF NOT inbox.claim(m.consumer, m.claim_id, m.digest, CASE WHEN m.future_time > clock_timestamp() THEN m.future_time END) THEN
        RETURN false;
    END IF;
    SELECT p.ctid INTO locked FROM inbox.parked p
    WHERE p.id BETWEEN id AND id AND (p.id || ':' || p.receipt = receipt) IS TRUE ORDER BY p.id FOR UPDATE;
    IF FOUND THEN
        DELETE FROM inbox.parked p WHERE p.ctid = locked;
    ELSE
        DELETE FROM inbox.claims c WHERE c.message_id = m.claim_id AND c.consumer = m.consumer;
    END IF;
    IF NOT FOUND THEN
        PERFORM inbox.raise_skipped('DELETE', CASE WHEN locked IS NULL THEN 'inbox.claims' ELSE 'inbox.parked' END::regclass);
    END IF;
    RETURN locked IS NOT NULL;
END
$$;

-- Call it after the handler's transaction has rolled back. It schedules a retry,
-- or parks the message for an operator. False means that the lease is lost, and nothing was done.
CREATE FUNCTION inbox.fail(receipt text, error text, permanent boolean DEFAULT false) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    id     bigint := inbox.receipt_id(receipt);
    locked tid;
BEGIN
    PERFORM inbox.require_every_row('inbox.parked');
    SELECT p.ctid INTO locked FROM inbox.parked p
    WHERE p.id BETWEEN id AND id AND (p.id || ':' || p.receipt = receipt) IS TRUE ORDER BY p.id FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE inbox.parked p SET reason = 'failed', error = left(error, 8000), receipt = NULL,
        run_after = CASE WHEN permanent IS NOT TRUE THEN clock_timestamp() + inbox.retry_wait(p.consumer, p.attempts) END
    WHERE p.ctid = locked;
    IF NOT FOUND THEN
        PERFORM inbox.raise_skipped('UPDATE', 'inbox.parked');
    END IF;
    RETURN true;
END
$$;

-- The packages put these two around a handler, whose own COMMIT would mark the message
-- done with half of its work. A commit runs every cursor WITH HOLD, and this one fails.
CREATE FUNCTION inbox.forbid_commit() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE 'DECLARE inbox_handler NO SCROLL CURSOR WITH HOLD FOR SELECT inbox.refuse_commit()';
END
$$;

-- False means that the transaction of inbox.forbid_commit has ended.
CREATE FUNCTION inbox.allow_commit() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_cursors WHERE name = 'inbox_handler') THEN
        RETURN false;
    END IF;
    EXECUTE 'CLOSE inbox_handler';
    RETURN true;
END
$$;

CREATE FUNCTION inbox.refuse_commit() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'inbox: a handler must not commit or roll back; its work is undone' USING ERRCODE = 'invalid_transaction_termination';
END
$$;

DO $$
DECLARE
    role text;
BEGIN
    FOR role IN
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl) WHERE oid = 'inbox.parked'::regclass AND privilege_type = 'DELETE'
    LOOP
        EXECUTE 'GRANT SELECT, INSERT, UPDATE, DELETE ON inbox.policies TO ' || role;
    END LOOP;
END
$$;
GRANT EXECUTE ON FUNCTION inbox.require_consumer, inbox.configure, inbox.retry_wait, inbox.claim_digest, inbox.find_front,
    inbox.start_attempt, inbox.take, inbox.receipt_id, inbox.finish, inbox.fail, inbox.forbid_commit, inbox.allow_commit,
    inbox.refuse_commit TO PUBLIC;

ALTER TABLE inbox.schema_migrations ALTER version SET DEFAULT 4;
INSERT INTO inbox.schema_migrations DEFAULT VALUES;
