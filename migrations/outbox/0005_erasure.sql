-- Erased messages, and a dedup_key for writers who may read no payload. No row is read or rewritten.
-- One statement, so that a tool that opens no transaction applies all of it or nothing.
DO $erasure$ BEGIN

-- Whether a message has this body, or NULL if there is no such message. Whoever
-- may call it can test a guess at a payload, so it takes a grant.
CREATE OR REPLACE FUNCTION outbox.has_payload(id uuid, destination text, body bytea) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    RETURN (SELECT coalesce(convert_to(m.payload, 'UTF8'), m.payload_binary) IS NOT DISTINCT FROM body
            FROM outbox.messages m WHERE m.id = id AND m.destination = destination);
END
$$;
REVOKE EXECUTE ON FUNCTION outbox.has_payload(uuid, text, bytea) FROM PUBLIC;

-- Open to all, since writers' grants may be older than this function and its column.
CREATE OR REPLACE FUNCTION outbox.is_erased(id uuid, destination text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    RETURN EXISTS (SELECT FROM outbox.messages m WHERE m.id = id AND m.destination = destination AND m.erased_at IS NOT NULL);
END
$$;
GRANT EXECUTE ON FUNCTION outbox.is_erased(uuid, text) TO PUBLIC;

CREATE OR REPLACE FUNCTION outbox.enqueue(
    topic text, payload text DEFAULT NULL, key text DEFAULT NULL, headers jsonb DEFAULT NULL,
    dedup_key text DEFAULT NULL, lock_key boolean DEFAULT false, id uuid DEFAULT NULL,
    destination text DEFAULT NULL, exchange text DEFAULT NULL, payload_binary bytea DEFAULT NULL,
    type text DEFAULT NULL, content_type text DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, expires_at timestamptz DEFAULT NULL
) RETURNS uuid
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    same_payload boolean;
BEGIN
    destination := coalesce(destination, 'default');
    IF lock_key THEN
        IF key IS NULL THEN
            RAISE EXCEPTION 'outbox: lock_key needs a key' USING ERRCODE = 'invalid_parameter_value';
        END IF;
        PERFORM pg_advisory_xact_lock(hashtextextended(key COLLATE "C", 1869968482));
    END IF;

    IF dedup_key IS NULL THEN
        id := coalesce(id, outbox.uuid_v7());
        INSERT INTO outbox.messages (id, destination, topic, exchange, key, payload, payload_binary,
                                     type, content_type, headers, deliver_at, expires_at)
        VALUES (id, destination, topic, exchange, key, payload, payload_binary,
                type, content_type, headers, deliver_at, expires_at);
        RETURN id;
    ELSIF dedup_key = '' THEN
        RAISE EXCEPTION 'outbox: dedup_key must not be empty' USING ERRCODE = 'invalid_parameter_value';
    ELSIF id IS NOT NULL THEN
        RAISE EXCEPTION 'outbox: give id or dedup_key, not both' USING ERRCODE = 'invalid_parameter_value';
    ELSIF payload IS NOT NULL AND payload_binary IS NOT NULL THEN
        -- A repeat inserts nothing, so the trigger would not see this.
        RAISE EXCEPTION 'outbox: give payload or payload_binary, not both' USING ERRCODE = 'check_violation', COLUMN = 'payload';
    END IF;

    -- Look first: ON CONFLICT alone would wait for a relay that is marking the
    -- row, and then fail under repeatable read. A later round follows a race
    -- with another writer, or with retention.
    id := outbox.derive_id(topic, dedup_key);
    FOR round IN 1..5 LOOP
        -- Either way the caller finds the row itself, under its own row-level security.
        IF has_column_privilege('outbox.messages'::regclass, 'payload', 'SELECT')
            AND has_column_privilege('outbox.messages'::regclass, 'payload_binary', 'SELECT')
        THEN
            SELECT coalesce(convert_to(m.payload, 'UTF8'), m.payload_binary)
                   IS NOT DISTINCT FROM coalesce(convert_to(payload, 'UTF8'), payload_binary)
            INTO same_payload
            FROM outbox.messages m WHERE m.id = id AND m.destination = destination;
        ELSE
            SELECT outbox.has_payload(m.id, m.destination, coalesce(convert_to(payload, 'UTF8'), payload_binary))
            INTO same_payload
            FROM outbox.messages m WHERE m.id = id AND m.destination = destination;
        END IF;
        IF same_payload THEN
            RETURN id;
        ELSIF NOT same_payload THEN
            IF outbox.is_erased(id, destination) THEN
                RETURN id;
            END IF;
            RAISE EXCEPTION 'outbox: message % already has this dedup_key, with a different payload', id
                USING ERRCODE = 'unique_violation';
        END IF;

        INSERT INTO outbox.messages (id, destination, topic, exchange, key, payload, payload_binary,
                                     type, content_type, headers, deliver_at, expires_at)
        VALUES (id, destination, topic, exchange, key, payload, payload_binary,
                type, content_type, headers, deliver_at, expires_at)
        ON CONFLICT ON CONSTRAINT messages_pkey DO NOTHING;
        IF FOUND THEN
            RETURN id;
        END IF;
    END LOOP;
    RAISE EXCEPTION 'outbox: message % exists, but this transaction cannot read it', id
        USING ERRCODE = 'serialization_failure';
END
$$;

-- An erased row is final and past its expires_at, which every binary respects. This keeps it so.
CREATE OR REPLACE FUNCTION outbox.keep_erased() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.status <> ALL ('{sent,discarded,expired,unconfirmed}')
        OR (NEW.erased_at, NEW.expires_at) IS DISTINCT FROM (OLD.erased_at, OLD.expires_at)
        OR num_nonnulls(NEW.key, NEW.payload, NEW.payload_binary, NEW.headers) > 0
    THEN
        RAISE EXCEPTION 'outbox: message % was erased, and can never be sent or filled in again', OLD.id
            USING ERRCODE = 'check_violation', HINT = 'Add AND erased_at IS NULL to leave such rows out.';
    END IF;
    RETURN NULL;
END
$$;

-- 0003_lean_insert.sql explains the locks.
DO $$
BEGIN
    SET LOCAL lock_timeout = '5s';
    LOCK outbox.messages IN SHARE UPDATE EXCLUSIVE MODE;
    SET LOCAL lock_timeout = '250ms';

    ALTER TABLE outbox.messages ADD erased_at timestamptz;
    CREATE TRIGGER keep_erased AFTER UPDATE ON outbox.messages
        FOR EACH ROW WHEN (OLD.erased_at IS NOT NULL) EXECUTE FUNCTION outbox.keep_erased();
    ALTER TABLE outbox.messages ENABLE ALWAYS TRIGGER keep_erased;

    ALTER TABLE outbox.schema_migrations ALTER version SET DEFAULT 5;
    INSERT INTO outbox.schema_migrations DEFAULT VALUES;
END
$$;

END $erasure$;
