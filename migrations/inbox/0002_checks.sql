-- The inbox's functions check what they read and write, and read no more than
-- the work in hand. No table is rewritten or indexed.
--
-- Checks: the database can show or change less than it should, through
-- row-level security, a trigger or a rule. That raises IB004, which is never
-- the message's fault.
--
-- Cost: statistics of a queue are often skewed or stale, and a plan outlives the
-- small table that it was made for. So each query leaves the planner one way. It
-- may not scan a table or sort; "BETWEEN x AND x" in place of "= x" keeps a
-- column in the ORDER BY, which then only one index can give; and a condition
-- under "IS TRUE" can use no index.

-- outbox/0002_versions.sql explains the two defaults.
ALTER TABLE inbox.schema_migrations
    ALTER version SET DEFAULT 2,
    ADD oldest_binary integer DEFAULT 1;

CREATE OR REPLACE FUNCTION inbox.skip_known_version() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN NOT EXISTS (SELECT FROM inbox.schema_migrations WHERE version = NEW.version) THEN NEW END;
END
$$;

-- A dump of the data, or a subscription, brings versions that a migrated database has.
CREATE TRIGGER skip_known BEFORE INSERT ON inbox.schema_migrations
    FOR EACH ROW EXECUTE FUNCTION inbox.skip_known_version();
ALTER TABLE inbox.schema_migrations ENABLE ALWAYS TRIGGER skip_known;

-- Fails if row-level security may keep a row of these tables from the caller.
-- Only a policy of plain "true" is known not to.
CREATE OR REPLACE FUNCTION inbox.require_every_row(VARIADIC tables regclass[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    checked regclass;
BEGIN
    FOREACH checked IN ARRAY tables LOOP
        CONTINUE WHEN NOT row_security_active(checked);
        IF EXISTS (
            SELECT FROM (VALUES ('r', 'SELECT'), ('a', 'INSERT'), ('w', 'UPDATE'), ('d', 'DELETE')) command (code, privilege)
            WHERE has_table_privilege(checked, privilege) AND (
                SELECT bool_or(polpermissive AND whole) AND bool_and(polpermissive OR whole)
                FROM pg_policy, LATERAL (SELECT coalesce(pg_get_expr(polqual, polrelid), 'true') = 'true'
                                            AND coalesce(pg_get_expr(polwithcheck, polrelid), 'true') = 'true'
                                            AND (polqual IS NOT NULL OR code = 'a' AND polwithcheck IS NOT NULL)) p (whole)
                WHERE polrelid = checked AND polcmd::text IN ('*', code)
                  AND EXISTS (SELECT FROM unnest(polroles) role WHERE CASE role WHEN 0 THEN true ELSE pg_has_role(role, 'USAGE') END)
            ) IS NOT TRUE
        ) THEN
            RAISE EXCEPTION USING ERRCODE = 'IB004', MESSAGE = format(
                'inbox: row-level security can hide rows of %1$s from the role %2$I. As its owner, run '
                'ALTER TABLE %1$s DISABLE ROW LEVEL SECURITY; or drop any restrictive policy and run '
                'CREATE POLICY %3$I ON %1$s TO %2$I USING (true);', checked, current_user, 'every_row_for_' || current_user);
        END IF;
    END LOOP;
    RETURN true;
END
$$;

CREATE OR REPLACE FUNCTION inbox.raise_skipped(command text, target regclass) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION USING ERRCODE = 'IB004', MESSAGE = format(
        'inbox: %s on %s changed fewer rows than it should. Drop the trigger or rule that skips them; `relay doctor` lists those.',
        command, target);
END
$$;

-- inbox.settings has no row after a TRUNCATE or in a schema-only dump. Readers
-- then take the defaults, and any UPDATE brings the row back, also from a role
-- that may not insert.
CREATE OR REPLACE FUNCTION inbox.restore_settings() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM inbox.settings) THEN
        INSERT INTO inbox.settings DEFAULT VALUES ON CONFLICT DO NOTHING;
        RAISE WARNING 'inbox.settings was empty, so this UPDATE changed nothing. It has its defaults again; repeat the UPDATE.';
    END IF;
    RETURN NULL;
END
$$;
CREATE TRIGGER restore AFTER UPDATE ON inbox.settings EXECUTE FUNCTION inbox.restore_settings();
INSERT INTO inbox.settings DEFAULT VALUES ON CONFLICT DO NOTHING;

-- Settings from a dump or a subscription take the place of the seeded row.
-- A row that has been changed stays, and conflicts.
CREATE OR REPLACE FUNCTION inbox.replace_seeded_settings() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM inbox.settings WHERE retention = '14 days' AND expired_through = '-infinity';
    RETURN NEW;
END
$$;
CREATE TRIGGER replace_seeded BEFORE INSERT ON inbox.settings
    FOR EACH ROW EXECUTE FUNCTION inbox.replace_seeded_settings();
ALTER TABLE inbox.settings ENABLE ALWAYS TRIGGER replace_seeded;

CREATE OR REPLACE FUNCTION inbox.claim(consumer text, message_id text, body_sha256 text, message_time timestamptz DEFAULT NULL)
RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    digest  bytea := decode(body_sha256, 'hex');
    earlier bytea;
BEGIN
    IF coalesce(consumer, '') = '' OR octet_length(consumer) > 255 THEN
        RAISE EXCEPTION 'inbox: consumer must have 1 to 255 bytes' USING ERRCODE = 'invalid_parameter_value';
    ELSIF coalesce(btrim(message_id), '') = '' THEN
        RAISE EXCEPTION 'inbox: the message has no id' USING ERRCODE = 'IB001';
    ELSIF octet_length(message_id) > 1024 THEN
        RAISE EXCEPTION 'inbox: the message id has % bytes, over the limit of 1024', octet_length(message_id) USING ERRCODE = 'IB001';
    ELSIF octet_length(digest) <> 32 THEN
        RAISE EXCEPTION 'inbox: body_sha256 must be 64 hex digits' USING ERRCODE = 'invalid_parameter_value';
    ELSIF row_security_active('inbox.claims'::regclass) OR row_security_active('inbox.settings'::regclass) THEN
        PERFORM inbox.require_every_row('inbox.claims', 'inbox.settings');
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
        SELECT c.body_sha256 INTO earlier FROM inbox.claims c WHERE c.message_id = message_id AND c.consumer = consumer;
        IF NOT FOUND THEN
            PERFORM inbox.raise_skipped('INSERT', 'inbox.claims');
        ELSIF earlier <> digest THEN
            RAISE EXCEPTION 'inbox: message % came before with a different body', message_id USING ERRCODE = 'IB002';
        END IF;
        RETURN false;
    END IF;

    -- After the insert, so that a claim which expired just before it is covered.
    IF message_time IS NOT NULL AND message_time <= coalesce(
        (SELECT greatest(clock_timestamp() - s.retention, s.expired_through) FROM inbox.settings s),
        clock_timestamp() - interval '14 days'
    ) THEN
        RAISE EXCEPTION 'inbox: message % is from %, older than the claims that are kept, and may have run before',
            message_id, message_time USING ERRCODE = 'IB003';
    END IF;
    RETURN true;
END
$$;

-- Deletes one batch of old claims and returns how many. Call it, each time in
-- a transaction of its own, until it returns less than batch_size.
CREATE OR REPLACE FUNCTION inbox.expire(batch_size integer DEFAULT 1000) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET client_min_messages = error AS $$
DECLARE
    cutoff  timestamptz;
    batch   tid[];
    deleted integer;
    latest  timestamptz;
BEGIN
    PERFORM inbox.require_every_row('inbox.claims', 'inbox.settings', 'inbox.parked');
    IF batch_size IS NULL OR batch_size < 1 THEN
        RAISE EXCEPTION 'inbox: batch_size must be at least 1' USING ERRCODE = 'invalid_parameter_value';
    ELSIF NOT pg_try_advisory_xact_lock(1768841839, 1) THEN -- "inbo"
        RETURN 0; -- someone else is at it
    ELSIF NOT EXISTS (SELECT FROM inbox.settings) THEN
        UPDATE inbox.settings SET expired_through = DEFAULT; -- see restore_settings
    END IF;
    SELECT now() - retention INTO STRICT cutoff FROM inbox.settings;

    -- A parked copy can be retried at any age, so its claim stays. OFFSET 0
    -- keeps this a walk of the oldest claims, and not a join of both tables.
    batch := ARRAY(
        SELECT c.ctid FROM inbox.claims c
        WHERE c.claimed_at < cutoff AND NOT EXISTS (
            SELECT FROM inbox.parked p WHERE p.message_id = c.message_id AND (p.consumer = c.consumer) IS TRUE OFFSET 0)
        ORDER BY c.claimed_at LIMIT batch_size);
    WITH gone AS (DELETE FROM inbox.claims WHERE ctid = ANY (batch) AND (claimed_at < cutoff) IS TRUE RETURNING claimed_at)
    SELECT count(*), max(claimed_at) INTO deleted, latest FROM gone;
    IF deleted < cardinality(batch) THEN
        PERFORM inbox.raise_skipped('DELETE', 'inbox.claims');
    END IF;

    UPDATE inbox.settings SET expired_through = latest WHERE expired_through < latest;
    IF EXISTS (SELECT FROM inbox.settings WHERE expired_through < latest) THEN
        PERFORM inbox.raise_skipped('UPDATE', 'inbox.settings');
    END IF;
    RETURN deleted;
END
$$;

-- Parks a message, once however often it comes. Commit before acknowledging.
CREATE OR REPLACE FUNCTION inbox.park(
    consumer text, reason text, error text DEFAULT NULL, message_id text DEFAULT NULL, body bytea DEFAULT NULL,
    key bytea DEFAULT NULL, topic text DEFAULT NULL, headers jsonb DEFAULT NULL, type text DEFAULT NULL,
    content_type text DEFAULT NULL, attempts integer DEFAULT 0
) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    digest  bytea := sha256(coalesce(body, ''));
    newest  bigint;
    added   bigint;
    copy    tid;
    unsound boolean;
BEGIN
    PERFORM inbox.require_every_row('inbox.parked', 'inbox.claims', 'inbox.starts');
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    IF btrim(message_id) = '' OR octet_length(message_id) > 1024 THEN
        message_id := NULL;
    END IF;
    headers := nullif(headers, 'null');
    DELETE FROM inbox.starts s WHERE s.message_id = message_id AND s.consumer = consumer;
    -- A rival ran it meanwhile, or a commit that seemed to fail did not.
    IF reason IN ('failed', 'crashed') AND EXISTS (
        SELECT FROM inbox.claims c
        WHERE c.message_id = message_id AND c.consumer = consumer AND coalesce(c.body_sha256, digest) = digest
    ) THEN
        RETURN;
    END IF;

    SELECT p.id INTO newest FROM inbox.parked p ORDER BY p.id DESC LIMIT 1;
    INSERT INTO inbox.parked AS p (consumer, reason, error, attempts, run_after, message_id, claim_id,
                                   topic, key, type, content_type, headers, body)
    VALUES (consumer, reason, left(error, 8000), attempts, CASE WHEN reason = 'waiting' THEN now() END,
            message_id, CASE WHEN reason <> 'conflict' THEN message_id END,
            topic, nullif(key, ''), type, content_type, headers, body)
    ON CONFLICT DO NOTHING RETURNING p.id INTO added;
    IF added > coalesce(newest, 0) THEN
        RETURN;
    END IF;

    SELECT p.ctid, p.reason IN ('too_old', 'corrupt') AND p.run_after IS NULL INTO copy, unsound FROM inbox.parked p
    WHERE p.message_id = message_id AND (p.consumer = consumer AND sha256(coalesce(p.body, '')) = digest) IS TRUE;
    -- Ids give the order, so a low one would pass its key's earlier messages.
    IF added IS NOT NULL OR copy IS NULL THEN
        RAISE EXCEPTION USING ERRCODE = 'IB004', MESSAGE =
            'inbox: the message did not reach the end of inbox.parked. If the table was copied without its sequence, run '
            'SELECT setval(''inbox.parked_id_seq'', max(id)) FROM inbox.parked; '
            'or else drop the trigger or rule that skips the INSERT, which `relay doctor` lists.';
    -- A copy that passed the checks takes the place of one that did not.
    ELSIF reason = 'waiting' AND unsound THEN
        UPDATE inbox.parked p SET reason = reason, error = left(error, 8000), headers = headers, run_after = now() WHERE p.ctid = copy;
        IF NOT FOUND AND EXISTS (SELECT FROM inbox.parked p WHERE p.ctid = copy) THEN
            PERFORM inbox.raise_skipped('UPDATE', 'inbox.parked');
        END IF;
    END IF;
END
$$;

-- Whether a message of this key has to wait behind a parked one.
CREATE OR REPLACE FUNCTION inbox.is_blocked(consumer text, key bytea) RETURNS boolean
LANGUAGE plpgsql STRICT SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    digest bytea := sha256(key);
BEGIN
    IF row_security_active('inbox.parked'::regclass) THEN
        PERFORM inbox.require_every_row('inbox.parked');
    END IF;
    PERFORM FROM inbox.parked p WHERE p.consumer = consumer AND sha256(p.key) BETWEEN digest AND digest ORDER BY sha256(p.key) LIMIT 1;
    RETURN FOUND;
END
$$;

-- Leases the consumer's next parked message that may run, and counts the
-- attempt, so that a crash counts too. Commit; then claim its claim_id, run it
-- and unpark it in one transaction. Passing the last id as after keeps a round
-- of calls from walking the same blocked rows again.
--
-- A walk of the due messages is long when many wait behind one key. A walk of
-- each key's first message is long when many keys have failed. So it takes a
-- step of each in turn, and costs as much as the shorter.
CREATE OR REPLACE FUNCTION inbox.lease_parked(consumer text, lease interval, in_order boolean DEFAULT true, after bigint DEFAULT 0)
RETURNS SETOF inbox.parked
LANGUAGE plpgsql SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    due    record;
    digest bytea := ''; -- how far the walk of keys is; NULL once it is among the messages without one
    head   bigint;
    heads  bigint[] := '{}';
BEGIN
    PERFORM inbox.require_every_row('inbox.parked');
    FOR due IN
        SELECT p.id, sha256(p.key) AS digest FROM inbox.parked p
        WHERE (p.consumer, p.id) > (consumer, after) AND p.consumer <= consumer AND p.run_after <= now()
        ORDER BY p.consumer, p.id
    LOOP
        IF NOT in_order OR due.digest IS NULL OR due.id = (
            SELECT p.id FROM inbox.parked p WHERE p.consumer = consumer AND sha256(p.key) BETWEEN due.digest AND due.digest
            ORDER BY sha256(p.key), p.id LIMIT 1
        ) THEN
            RETURN QUERY SELECT * FROM inbox.lease_one(due.id, lease);
            EXIT WHEN FOUND;
            CONTINUE;
        END IF;

        IF digest IS NOT NULL THEN
            SELECT sha256(p.key), p.id INTO digest, head FROM inbox.parked p WHERE p.consumer = consumer AND sha256(p.key) > digest
            ORDER BY sha256(p.key), p.id LIMIT 1;
        END IF;
        IF digest IS NULL THEN
            SELECT p.id INTO head FROM inbox.parked p WHERE p.consumer = consumer AND sha256(p.key) IS NULL AND p.id > coalesce(head, due.id)
            ORDER BY sha256(p.key), p.id LIMIT 1;
        END IF;
        IF head IS NOT NULL THEN
            heads := heads || head;
            CONTINUE;
        END IF;

        FOR head IN SELECT h FROM unnest(heads) h WHERE h > due.id ORDER BY h LOOP
            RETURN QUERY SELECT * FROM inbox.lease_one(head, lease);
            EXIT WHEN FOUND;
        END LOOP;
        RETURN;
    END LOOP;
END
$$;

-- The step of lease_parked that takes one message, unless that is locked or not due.
CREATE OR REPLACE FUNCTION inbox.lease_one(id bigint, lease interval) RETURNS SETOF inbox.parked
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    locked tid;
BEGIN
    SELECT p.ctid INTO locked FROM inbox.parked p WHERE p.id BETWEEN id AND id AND (p.run_after <= now()) IS TRUE
    ORDER BY p.id FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        RETURN QUERY
        UPDATE inbox.parked p SET run_after = now() + lease, attempts = p.attempts + 1, claim_id = coalesce(p.claim_id, 'parked-' || p.id)
        WHERE p.ctid = locked RETURNING p.*;
        IF NOT FOUND THEN
            PERFORM inbox.raise_skipped('UPDATE', 'inbox.parked');
        END IF;
    END IF;
END
$$;

-- Deletes a leased message, in the transaction that runs it. False means that
-- it was discarded or has run since the lease, so roll back.
CREATE OR REPLACE FUNCTION inbox.unpark(id bigint) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    locked tid;
BEGIN
    PERFORM inbox.require_every_row('inbox.parked');
    SELECT p.ctid INTO locked FROM inbox.parked p WHERE p.id BETWEEN id AND id ORDER BY p.id FOR UPDATE;
    DELETE FROM inbox.parked p WHERE p.ctid = locked;
    IF locked IS NOT NULL AND NOT FOUND THEN
        PERFORM inbox.raise_skipped('DELETE', 'inbox.parked');
    END IF;
    RETURN FOUND;
END
$$;

-- Ends a lease that had no effect. Without a wait, the message is left for an
-- operator. Any other NULL leaves its column as it is.
CREATE OR REPLACE FUNCTION inbox.repark(id bigint, reason text, error text, attempts integer DEFAULT NULL, wait interval DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    locked tid;
BEGIN
    PERFORM inbox.require_every_row('inbox.parked');
    SELECT p.ctid INTO locked FROM inbox.parked p WHERE p.id BETWEEN id AND id ORDER BY p.id FOR UPDATE;
    UPDATE inbox.parked p
    SET reason = coalesce(reason, p.reason), error = coalesce(left(error, 8000), p.error), attempts = coalesce(attempts, p.attempts),
        run_after = now() + wait, claim_id = CASE WHEN reason IS DISTINCT FROM 'conflict' THEN p.claim_id END
    WHERE p.ctid = locked;
    IF locked IS NOT NULL AND NOT FOUND THEN
        PERFORM inbox.raise_skipped('UPDATE', 'inbox.parked');
    END IF;
END
$$;

-- These run with the caller's rights. Where new functions are closed by default,
-- consumers would otherwise lose the functions above that call them.
GRANT EXECUTE ON FUNCTION inbox.require_every_row, inbox.raise_skipped, inbox.lease_one, inbox.unpark, inbox.repark TO PUBLIC;

-- Binaries of version 1 look only at the rows.
INSERT INTO inbox.schema_migrations DEFAULT VALUES;
