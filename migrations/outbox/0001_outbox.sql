-- The outbox: its tables, triggers and outbox.enqueue. docs/schema.md explains them.

-- CREATE SCHEMA IF NOT EXISTS needs the right to create schemas even when it
-- does nothing, and the owner of a schema made beforehand may not have it.
DO $$
BEGIN
    IF to_regnamespace('outbox') IS NULL THEN
        CREATE SCHEMA outbox;
    END IF;
END
$$;

CREATE TABLE outbox.schema_migrations (
    version integer PRIMARY KEY
);

-- PostgreSQL has uuidv7() only from 18. This puts the time in milliseconds in
-- front of a random UUID, and turns its version from 4 into 7.
CREATE FUNCTION outbox.uuid_v7() RETURNS uuid
LANGUAGE sql VOLATILE
RETURN encode(set_bit(set_bit(overlay(
    uuid_send(gen_random_uuid())
    PLACING substr(int8send(floor(date_part('epoch', clock_timestamp()) * 1000)::bigint), 3)
    FROM 1 FOR 6), 52, 1), 53, 1), 'hex')::uuid;

-- The id that a dedup_key stands for: a version 8 UUID cut from a SHA-256.
CREATE FUNCTION outbox.derive_id(topic text, dedup_key text) RETURNS uuid
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    digest bytea := substr(sha256(convert_to(topic, 'UTF8') || decode('00', 'hex') || convert_to(dedup_key, 'UTF8')), 1, 16);
BEGIN
    digest := set_byte(digest, 6, (get_byte(digest, 6) & 15) | 128);
    digest := set_byte(digest, 8, (get_byte(digest, 8) & 63) | 128);
    RETURN encode(digest, 'hex')::uuid;
END
$$;

CREATE TABLE outbox.messages (
    -- With a larger cache, connections would draw numbers out of order.
    seq             bigint GENERATED ALWAYS AS IDENTITY (CACHE 1),

    -- The writer's columns.
    id              uuid NOT NULL DEFAULT outbox.uuid_v7(),
    destination     text COLLATE "C" NOT NULL DEFAULT 'default',
    topic           text NOT NULL,
    exchange        text,
    key             text COLLATE "C",
    payload         text,
    payload_binary  bytea,
    type            text,
    content_type    text,
    headers         jsonb,
    deliver_at      timestamptz,
    expires_at      timestamptz,

    -- The relay's columns.
    created_at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    status          text COLLATE "C" NOT NULL DEFAULT 'pending' CHECK (status = ANY (
                        '{pending,scheduled,retrying,held,dead,sent,discarded,expired,unconfirmed}')),
    sent_at         timestamptz,
    closed_at       timestamptz, -- when it became final without a confirm
    next_attempt_at timestamptz NOT NULL DEFAULT '-infinity',
    attempts        integer NOT NULL DEFAULT 0,
    pushbacks       integer NOT NULL DEFAULT 0,
    last_error      text,
    failures        jsonb,       -- the last ten, oldest first: {"at", "outcome", "error"}
    replays         integer NOT NULL DEFAULT 0,
    first_sent_at   timestamptz, -- the first confirm of a row that has been replayed
    action_ids      bigint[],    -- what operators did to it: see outbox.actions
    lane            smallint NOT NULL GENERATED ALWAYS AS (coalesce(hashtext(key), seq) & 31) STORED,
    size            integer NOT NULL GENERATED ALWAYS AS (
                        coalesce(octet_length(payload), octet_length(payload_binary), 0)
                        + coalesce(octet_length(headers::text), 0)) STORED,

    -- Each mark adds a second entry beside the first. Merging the two frees too
    -- little to save the page from splitting, and is tried again and again.
    PRIMARY KEY (id, destination) WITH (deduplicate_items = off)
) WITH (
    -- A queue turns over far faster than it grows, so vacuum by a count of
    -- rows and barely by the size of the table.
    autovacuum_vacuum_scale_factor = 0.01,
    autovacuum_vacuum_threshold = 20000,
    autovacuum_vacuum_insert_scale_factor = 0.05,
    autovacuum_vacuum_insert_threshold = 100000,
    autovacuum_analyze_scale_factor = 0.05,
    autovacuum_analyze_threshold = 20000,
    autovacuum_vacuum_cost_limit = 1000,
    -- Skipping index cleanup would leave dead entries at the head of the queue.
    vacuum_index_cleanup = on,
    -- Truncation takes a lock that makes writers wait.
    vacuum_truncate = off
);

-- Beside the primary key, a sent row is in at most two of these.
CREATE INDEX messages_pending ON outbox.messages (destination, lane, seq)
    WHERE status = 'pending';
CREATE INDEX messages_scheduled ON outbox.messages (destination, deliver_at, seq)
    WHERE status = 'scheduled';
CREATE INDEX messages_retrying ON outbox.messages (destination, lane, next_attempt_at)
    WHERE status = 'retrying';
CREATE INDEX messages_stuck ON outbox.messages (destination, status, lane, key, seq)
    WHERE status IN ('retrying', 'held', 'dead');
CREATE INDEX messages_final ON outbox.messages (destination, coalesce(sent_at, closed_at, created_at))
    WHERE status IN ('sent', 'discarded', 'expired', 'unconfirmed');
-- For operators alone, who look for a message by its key. Each era of 262,144
-- seqs has its own part, so that marks touch a few recent pages instead of a
-- random one of the whole index.
CREATE INDEX messages_final_by_key ON outbox.messages ((seq >> 18), key, seq)
    WHERE status IN ('sent', 'discarded', 'expired', 'unconfirmed') AND key IS NOT NULL;
-- For operators too, so that the few that were not sent need no search among the many that were.
CREATE INDEX messages_unsent ON outbox.messages (destination, status, coalesce(sent_at, closed_at, created_at))
    WHERE status IN ('discarded', 'expired', 'unconfirmed');

-- A relay locks a lane's row to work on its messages. Whatever makes an old
-- message pending again raises the generation and notes the lowest such seq.
CREATE TABLE outbox.lanes (
    destination  text COLLATE "C" NOT NULL,
    lane         smallint NOT NULL,
    generation   bigint NOT NULL DEFAULT 0,
    reopened_seq bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (destination, lane)
) WITH (fillfactor = 20, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 500);

-- One row for each command of an operator, however many messages it changed.
CREATE TABLE outbox.actions (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at          timestamptz NOT NULL DEFAULT clock_timestamp(),
    destination text COLLATE "C" NOT NULL,
    action      text NOT NULL, -- retry, discard, replay, pause or resume
    actor       text NOT NULL, -- the name that the operator gave
    role        text NOT NULL DEFAULT session_user,
    reason      text,
    selection   jsonb,         -- the ids or the filter
    messages    bigint NOT NULL DEFAULT 0
);

-- Relays claim nothing for a destination that has a row here.
CREATE TABLE outbox.pauses (
    destination text COLLATE "C" PRIMARY KEY,
    since       timestamptz NOT NULL DEFAULT clock_timestamp(),
    action_id   bigint
);

-- A crash or a failover empties an unlogged table, and can also turn the
-- sequence back. A new token tells relays to forget what they knew of it.
CREATE UNLOGGED TABLE outbox.epoch (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    token    uuid NOT NULL DEFAULT gen_random_uuid()
);

CREATE FUNCTION outbox.refuse_size(what text, size bigint, most bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF size > most THEN
        RAISE EXCEPTION 'outbox: % has % bytes, over the limit of %', what, size, most
            USING ERRCODE = 'check_violation', COLUMN = what;
    END IF;
END
$$;

-- A trigger, because CHECK constraints would run again each time the relay
-- marks a row, and would copy the payload into their error.
CREATE FUNCTION outbox.admit() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(NEW.topic, '') = '' THEN
        RAISE EXCEPTION 'outbox: topic must not be empty' USING ERRCODE = 'check_violation', COLUMN = 'topic';
    ELSIF NEW.destination = '' THEN
        RAISE EXCEPTION 'outbox: destination must not be empty' USING ERRCODE = 'check_violation', COLUMN = 'destination';
    ELSIF NEW.payload IS NOT NULL AND NEW.payload_binary IS NOT NULL THEN
        RAISE EXCEPTION 'outbox: give payload or payload_binary, not both' USING ERRCODE = 'check_violation', COLUMN = 'payload';
    ELSIF jsonb_typeof(NEW.headers) <> 'object' THEN
        RAISE EXCEPTION 'outbox: headers must be a JSON object, not %', jsonb_typeof(NEW.headers)
            USING ERRCODE = 'check_violation', COLUMN = 'headers';
    END IF;

    -- Nearly every row passes this one cheap test and skips the calls.
    IF greatest(octet_length(NEW.destination), octet_length(NEW.topic), octet_length(NEW.exchange),
                octet_length(NEW.key), octet_length(NEW.type), octet_length(NEW.content_type)) > 255
        OR greatest(octet_length(NEW.payload), octet_length(NEW.payload_binary), octet_length(NEW.headers::text)) > 1048576
    THEN
        PERFORM outbox.refuse_size('destination', octet_length(NEW.destination), 255),
                outbox.refuse_size('topic', octet_length(NEW.topic), 1024),
                outbox.refuse_size('exchange', octet_length(NEW.exchange), 1024),
                outbox.refuse_size('key', octet_length(NEW.key), 2048),
                outbox.refuse_size('type', octet_length(NEW.type), 1024),
                outbox.refuse_size('content_type', octet_length(NEW.content_type), 1024),
                outbox.refuse_size('headers', octet_length(NEW.headers::text), 1048576),
                outbox.refuse_size('payload', octet_length(NEW.payload), 67108864),
                outbox.refuse_size('payload_binary', octet_length(NEW.payload_binary), 67108864);
    END IF;

    -- Text that has no UTF-8 form would fail every read of its lane.
    IF getdatabaseencoding() <> 'UTF8' THEN
        PERFORM convert_to(concat_ws(' ', NEW.destination, NEW.topic, NEW.exchange, NEW.key, NEW.payload,
                                     NEW.type, NEW.content_type, NEW.headers), 'UTF8');
    END IF;

    -- Many libraries send NULL for a column that the program left unset.
    IF NEW.id IS NULL OR NEW.destination IS NULL THEN
        NEW.id := coalesce(NEW.id, outbox.uuid_v7());
        NEW.destination := coalesce(NEW.destination, 'default');
    END IF;
    IF NEW.deliver_at IS NOT NULL AND NEW.status = 'pending' THEN
        NEW.status := 'scheduled';
    END IF;
    RETURN NEW;
END
$$;

CREATE TRIGGER admit BEFORE INSERT ON outbox.messages
    FOR EACH ROW EXECUTE FUNCTION outbox.admit();

CREATE FUNCTION outbox.revive() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE outbox.messages SET status = 'retrying', next_attempt_at = now()
    WHERE id = NEW.id AND destination = NEW.destination;
    RETURN NULL;
END
$$;

-- A failed row that someone sets to pending would lie below the relays' floors,
-- and later rows of its key would pass it. As a due retry it keeps its place.
-- A BEFORE trigger would make every mark lock its row first.
CREATE TRIGGER revive AFTER UPDATE OF status ON outbox.messages
    FOR EACH ROW WHEN (NEW.status = 'pending' AND OLD.status IN ('dead', 'retrying'))
    EXECUTE FUNCTION outbox.revive();

CREATE FUNCTION outbox.ring() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('outbox', '');
    RETURN NULL;
END
$$;

-- NOTIFY serialises the commits of the whole cluster, so writers send it only
-- while a sleeping relay holds this lock. 1869968482 spells "outb".
CREATE TRIGGER doorbell AFTER INSERT ON outbox.messages
    FOR EACH STATEMENT WHEN (NOT pg_try_advisory_xact_lock_shared(1869968482, 1))
    EXECUTE FUNCTION outbox.ring();

CREATE FUNCTION outbox.enqueue(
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
        SELECT coalesce(convert_to(m.payload, 'UTF8'), m.payload_binary)
               IS NOT DISTINCT FROM coalesce(convert_to(payload, 'UTF8'), payload_binary)
        INTO same_payload
        FROM outbox.messages m WHERE m.id = id AND m.destination = destination;
        IF same_payload THEN
            RETURN id;
        ELSIF FOUND THEN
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

CREATE FUNCTION outbox.enqueue(
    topic text, payload json, key text DEFAULT NULL, headers jsonb DEFAULT NULL,
    dedup_key text DEFAULT NULL, lock_key boolean DEFAULT false, id uuid DEFAULT NULL,
    destination text DEFAULT NULL, exchange text DEFAULT NULL, payload_binary bytea DEFAULT NULL,
    type text DEFAULT NULL, content_type text DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, expires_at timestamptz DEFAULT NULL
) RETURNS uuid
LANGUAGE sql
RETURN outbox.enqueue(topic, payload::text, key, headers, dedup_key, lock_key, id, destination,
                      exchange, payload_binary, type, content_type, deliver_at, expires_at);

CREATE FUNCTION outbox.enqueue(
    topic text, payload jsonb, key text DEFAULT NULL, headers jsonb DEFAULT NULL,
    dedup_key text DEFAULT NULL, lock_key boolean DEFAULT false, id uuid DEFAULT NULL,
    destination text DEFAULT NULL, exchange text DEFAULT NULL, payload_binary bytea DEFAULT NULL,
    type text DEFAULT NULL, content_type text DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, expires_at timestamptz DEFAULT NULL
) RETURNS uuid
LANGUAGE sql
RETURN outbox.enqueue(topic, payload::text, key, headers, dedup_key, lock_key, id, destination,
                      exchange, payload_binary, type, content_type, deliver_at, expires_at);

INSERT INTO outbox.schema_migrations (version) VALUES (1);
