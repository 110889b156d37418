-- enqueue takes properties, and knows of erased messages and of writers who may read no payload.
-- One statement, so that a tool that opens no transaction applies all of it or nothing.
DO $enqueue$ BEGIN

-- Beside the new overloads, these would make calls ambiguous. Dropping them would fail the
-- statements that are calling them, and users' views and functions may depend on them.
ALTER FUNCTION outbox.enqueue(text, text, text, jsonb, text, boolean, uuid, text, text, bytea, text, text, timestamptz, timestamptz)
    RENAME TO enqueue_v1;
ALTER FUNCTION outbox.enqueue(text, json, text, jsonb, text, boolean, uuid, text, text, bytea, text, text, timestamptz, timestamptz)
    RENAME TO enqueue_v1;
ALTER FUNCTION outbox.enqueue(text, jsonb, text, jsonb, text, boolean, uuid, text, text, bytea, text, text, timestamptz, timestamptz)
    RENAME TO enqueue_v1;

-- A writer may have no grant on the column properties, so only an insert that has some names it.
CREATE FUNCTION outbox.enqueue(
    topic text, payload text DEFAULT NULL, key text DEFAULT NULL, headers jsonb DEFAULT NULL,
    dedup_key text DEFAULT NULL, lock_key boolean DEFAULT false, id uuid DEFAULT NULL,
    destination text DEFAULT NULL, exchange text DEFAULT NULL, payload_binary bytea DEFAULT NULL,
    type text DEFAULT NULL, content_type text DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, expires_at timestamptz DEFAULT NULL, properties jsonb DEFAULT NULL
) RETURNS uuid
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    same_payload boolean;
BEGIN
    IF lock_key THEN
        IF key IS NULL THEN
            RAISE EXCEPTION 'outbox: lock_key needs a key' USING ERRCODE = 'invalid_parameter_value';
        END IF;
        PERFORM pg_advisory_xact_lock(hashtextextended(key COLLATE "C", 1869968482));
    END IF;

    IF dedup_key IS NULL THEN
        id := coalesce(id, outbox.uuid_v7());
        IF properties IS NULL THEN
            INSERT INTO outbox.messages (id, destination, topic, exchange, key, payload, payload_binary,
                                         type, content_type, headers, deliver_at, expires_at)
            VALUES (id, coalesce(destination, 'default'), topic, exchange, key, payload, payload_binary,
                    type, content_type, headers, deliver_at, expires_at);
        ELSE
            INSERT INTO outbox.messages (id, destination, topic, exchange, key, payload, payload_binary,
                                         type, content_type, headers, deliver_at, expires_at, properties)
            VALUES (id, coalesce(destination, 'default'), topic, exchange, key, payload, payload_binary,
                    type, content_type, headers, deliver_at, expires_at, properties);
        END IF;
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
    destination := coalesce(destination, 'default');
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

        IF properties IS NULL THEN
            INSERT INTO outbox.messages (id, destination, topic, exchange, key, payload, payload_binary,
                                         type, content_type, headers, deliver_at, expires_at)
            VALUES (id, destination, topic, exchange, key, payload, payload_binary,
                    type, content_type, headers, deliver_at, expires_at)
            ON CONFLICT ON CONSTRAINT messages_pkey DO NOTHING;
        ELSE
            INSERT INTO outbox.messages (id, destination, topic, exchange, key, payload, payload_binary,
                                         type, content_type, headers, deliver_at, expires_at, properties)
            VALUES (id, destination, topic, exchange, key, payload, payload_binary,
                    type, content_type, headers, deliver_at, expires_at, properties)
            ON CONFLICT ON CONSTRAINT messages_pkey DO NOTHING;
        END IF;
        IF FOUND THEN
            RETURN id;
        END IF;
    END LOOP;
    RAISE EXCEPTION 'outbox: message % exists, but this transaction cannot read it', id
        USING ERRCODE = 'serialization_failure';
END
$$;

CREATE FUNCTION outbox.enqueue(
    topic text, payload json, key text DEFAULT NULL, headers jsonb DEFAULT NULL,
    dedup_key text DEFAULT NULL, lock_key boolean DEFAULT false, id uuid DEFAULT NULL,
    destination text DEFAULT NULL, exchange text DEFAULT NULL, payload_binary bytea DEFAULT NULL,
    type text DEFAULT NULL, content_type text DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, expires_at timestamptz DEFAULT NULL, properties jsonb DEFAULT NULL
) RETURNS uuid
LANGUAGE sql
RETURN outbox.enqueue(topic, payload::text, key, headers, dedup_key, lock_key, id, destination,
                      exchange, payload_binary, type, content_type, deliver_at, expires_at, properties);

CREATE FUNCTION outbox.enqueue(
    topic text, payload jsonb, key text DEFAULT NULL, headers jsonb DEFAULT NULL,
    dedup_key text DEFAULT NULL, lock_key boolean DEFAULT false, id uuid DEFAULT NULL,
    destination text DEFAULT NULL, exchange text DEFAULT NULL, payload_binary bytea DEFAULT NULL,
    type text DEFAULT NULL, content_type text DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, expires_at timestamptz DEFAULT NULL, properties jsonb DEFAULT NULL
) RETURNS uuid
LANGUAGE sql
RETURN outbox.enqueue(topic, payload::text, key, headers, dedup_key, lock_key, id, destination,
                      exchange, payload_binary, type, content_type, deliver_at, expires_at, properties);

-- The other two call this one. Its language stays, for the statements that are calling it.
CREATE OR REPLACE FUNCTION outbox.enqueue_v1(
    topic text, payload text DEFAULT NULL, key text DEFAULT NULL, headers jsonb DEFAULT NULL,
    dedup_key text DEFAULT NULL, lock_key boolean DEFAULT false, id uuid DEFAULT NULL,
    destination text DEFAULT NULL, exchange text DEFAULT NULL, payload_binary bytea DEFAULT NULL,
    type text DEFAULT NULL, content_type text DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, expires_at timestamptz DEFAULT NULL
) RETURNS uuid
LANGUAGE plpgsql AS $$
BEGIN
    RETURN outbox.enqueue(topic, payload, key, headers, dedup_key, lock_key, id, destination,
                          exchange, payload_binary, type, content_type, deliver_at, expires_at, NULL);
END
$$;

-- Each new overload gets the owner and the grants of the one that it replaces, and no others.
DO $$
DECLARE
    pair record;
    item record;
BEGIN
    FOR pair IN
        SELECT fresh.oid::regprocedure AS name, former.proowner AS owner, former.proacl AS acl
        FROM pg_proc fresh JOIN pg_proc former
            ON former.pronamespace = fresh.pronamespace AND former.proname = 'enqueue_v1'
            AND oidvectortypes(former.proargtypes) || ', jsonb' = oidvectortypes(fresh.proargtypes)
        WHERE fresh.pronamespace = to_regnamespace('outbox') AND fresh.proname = 'enqueue'
            AND (fresh.proowner, fresh.proacl) IS DISTINCT FROM (former.proowner, former.proacl)
    LOOP
        EXECUTE format('ALTER FUNCTION %s OWNER TO %s', pair.name, pair.owner::regrole);
        FOR item IN SELECT grantee FROM pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner))) WHERE oid = pair.name LOOP
            EXECUTE format('REVOKE ALL ON FUNCTION %s FROM %s', pair.name, coalesce(nullif(item.grantee, 0)::regrole::text, 'PUBLIC'));
        END LOOP;
        FOR item IN SELECT * FROM aclexplode(coalesce(pair.acl, acldefault('f', pair.owner))) LOOP
            EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s %s', pair.name, coalesce(nullif(item.grantee, 0)::regrole::text, 'PUBLIC'),
                           CASE WHEN item.is_grantable THEN 'WITH GRANT OPTION' END);
        END LOOP;
    END LOOP;
END
$$;

ALTER TABLE outbox.schema_migrations ALTER version SET DEFAULT 6;
INSERT INTO outbox.schema_migrations DEFAULT VALUES;

END $enqueue$;
