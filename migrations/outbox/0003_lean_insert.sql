-- Postgres prepares a table's checks, generated columns, defaults and trigger
-- conditions anew for every statement. This gives their work to the function
-- admit, which needs less for it, and adds the column properties, which admit
-- checks. No row is read or rewritten.

-- The factor puts the milliseconds into the first six bytes. 112 is version 7.
CREATE OR REPLACE FUNCTION outbox.uuid_v7() RETURNS uuid
LANGUAGE sql VOLATILE
RETURN encode(set_byte(overlay(
    uuid_send(gen_random_uuid())
    PLACING int8send((date_part('epoch', clock_timestamp()) * 65536000)::bigint)
    FROM 1), 6, 112), 'hex')::uuid;

-- Checks a new row, gives it an id, a lane and a size, and rings the doorbell:
-- NOTIFY serialises the commits of the whole cluster, so writers send it only
-- while a sleeping relay holds the advisory lock. 1869968482 spells "outb".
--
-- PL/pgSQL prepares an expression in each transaction that reaches it, at about
-- a thousand instructions for every column and call, so measure any change with
-- the benchmark's insert scenario. STABLE spares each expression a snapshot.
-- Writers may lack EXECUTE on any function that is younger than their grants.
CREATE OR REPLACE FUNCTION outbox.admit() RETURNS trigger
LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- A shortcut for a row of only a topic, a key, a payload and perhaps an id. The six bytes
    -- are two characters in UTF-8 alone: a test of the encoding that the planner does once.
    IF num_nonnulls(NEW.exchange, NEW.payload_binary, NEW.type, NEW.content_type,
                    NEW.headers, NEW.properties, NEW.deliver_at, NEW.lane, NEW.size) = 0 THEN
        IF octet_length(nullif(NEW.topic, '') || NEW.key) <= 1024 AND octet_length(NEW.payload) <= 67108864
            AND NEW.destination = 'default' AND NEW.status = 'pending'
            AND length(E'\xe3\xa1\xa1\xe3\xa1\xa1') = 2 AND pg_try_advisory_xact_lock_shared(1869968482, 1)
        THEN
            NEW.id := coalesce(NEW.id, outbox.uuid_v7());
            NEW.lane := hashtext(NEW.key) & 31;
            NEW.size := octet_length(NEW.payload);
            RETURN NEW;
        END IF;
    END IF;

    DECLARE
        size integer := coalesce(octet_length(NEW.payload), octet_length(NEW.payload_binary), 0)
                        + coalesce(octet_length(NEW.headers::text), 0);
    BEGIN
        -- Nearly every other row passes this one test, and skips the checks within.
        IF (NEW.topic <> '' AND NEW.destination <> '' AND NEW.status = 'pending' AND size <= 1048576
            AND greatest(octet_length(NEW.destination), octet_length(NEW.topic), octet_length(NEW.exchange),
                         octet_length(NEW.key), octet_length(NEW.type), octet_length(NEW.content_type)) <= 255
            AND num_nonnulls(NEW.properties, NEW.deliver_at, NEW.lane, NEW.size) = 0
            AND (NEW.payload IS NULL OR NEW.payload_binary IS NULL)
            AND coalesce(jsonb_typeof(NEW.headers), 'object') = 'object' AND length(E'\xe3\xa1\xa1\xe3\xa1\xa1') = 2) IS NOT TRUE
        THEN
            IF NEW.status <> ALL ('{pending,scheduled,retrying,held,dead,sent,discarded,expired,unconfirmed}') THEN
                RAISE EXCEPTION 'outbox: % is not a status', quote_literal(NEW.status)
                    USING ERRCODE = 'check_violation', COLUMN = 'status';
            END IF;

            size := size + coalesce(octet_length(NEW.properties::text), 0);

            -- Replication and restores bring rows that were admitted elsewhere.
            IF current_setting('session_replication_role') <> 'replica' AND NOT EXISTS (
                SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = TG_RELID AND tgname = 'admit' AND tgenabled IN ('D', 'R'))
            THEN
                -- A row from a dump has both, and has them right.
                IF num_nonnulls(NEW.lane, NEW.size) > 0
                    AND (NEW.lane = coalesce(hashtext(NEW.key), NEW.lane) & 31 AND NEW.size = size) IS NOT TRUE
                THEN
                    RAISE EXCEPTION 'outbox: lane and size follow from the other columns, so leave them out'
                        USING ERRCODE = 'generated_always';
                END IF;

                -- For a column that the program left unset, libraries send NULL or JSON's null.
                NEW.destination := coalesce(NEW.destination, 'default');
                IF NEW.headers = 'null' THEN
                    NEW.headers := NULL;
                    size := size - length('null');
                END IF;

                IF NEW.properties = 'null' THEN
                    NEW.properties := NULL;
                    size := size - length('null');
                ELSIF jsonb_typeof(NEW.properties) <> 'object' THEN
                    RAISE EXCEPTION 'outbox: properties must be a JSON object, not %', jsonb_typeof(NEW.properties)
                        USING ERRCODE = 'check_violation', COLUMN = 'properties';
                ELSIF NEW.properties IS NOT NULL THEN
                    DECLARE
                        known text[] := '{correlation_id,reply_to,priority,expiration_ms,content_encoding,app_id,headers,partition,timestamp,key_base64}';
                    BEGIN
                        IF NEW.properties - known <> '{}' THEN
                            RAISE EXCEPTION 'outbox: properties has the unknown key %',
                                (SELECT to_json(left(min(name), 100)) FROM jsonb_object_keys(NEW.properties - known) name)
                                USING ERRCODE = 'check_violation', COLUMN = 'properties',
                                      HINT = 'The keys are ' || array_to_string(known, ', ') || '.';
                        END IF;
                    END;
                END IF;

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

                IF size > 1048576 OR greatest(octet_length(NEW.destination), octet_length(NEW.topic), octet_length(NEW.exchange),
                                              octet_length(NEW.key), octet_length(NEW.type), octet_length(NEW.content_type)) > 255
                THEN
                    PERFORM outbox.refuse_size('destination', octet_length(NEW.destination), 255),
                            outbox.refuse_size('topic', octet_length(NEW.topic), 1024),
                            outbox.refuse_size('exchange', octet_length(NEW.exchange), 1024),
                            outbox.refuse_size('key', octet_length(NEW.key), 2048),
                            outbox.refuse_size('type', octet_length(NEW.type), 1024),
                            outbox.refuse_size('content_type', octet_length(NEW.content_type), 1024),
                            outbox.refuse_size('headers', octet_length(NEW.headers::text), 1048576),
                            outbox.refuse_size('properties', octet_length(NEW.properties::text), 1048576),
                            outbox.refuse_size('payload', octet_length(NEW.payload), 67108864),
                            outbox.refuse_size('payload_binary', octet_length(NEW.payload_binary), 67108864);
                END IF;

                -- Text that has no UTF-8 form would fail every read of its lane.
                IF getdatabaseencoding() <> 'UTF8' THEN
                    PERFORM convert_to(concat_ws(' ', NEW.destination, NEW.topic, NEW.exchange, NEW.key, NEW.payload,
                                                 NEW.type, NEW.content_type, NEW.headers, NEW.properties), 'UTF8');
                END IF;

                -- A dumped row that had come due keeps its place.
                IF NEW.deliver_at IS NOT NULL AND NEW.status = 'pending' AND (NEW.lane IS NULL OR NEW.deliver_at > now()) THEN
                    NEW.status := 'scheduled';
                END IF;
            END IF;
        END IF;
        NEW.size := size;
    END;

    NEW.lane := coalesce(hashtext(NEW.key), NEW.lane, NEW.seq) & 31;
    IF NEW.id IS NULL THEN
        NEW.id := outbox.uuid_v7();
    END IF;
    IF NOT pg_try_advisory_xact_lock_shared(1869968482, 1) THEN
        -- Once in a transaction, unless someone has turned the doorbell off.
        IF current_setting('relay.rang', true) IS DISTINCT FROM TG_RELID::text THEN
            PERFORM set_config('relay.rang', TG_RELID::text, true);
            PERFORM pg_notify('outbox', '') FROM pg_catalog.pg_trigger
            WHERE tgrelid = TG_RELID AND tgname = 'doorbell' AND tgenabled <> 'D';
        END IF;
    END IF;
    RETURN NEW;
END
$$;

-- Keeps the lane and size true when someone changes a key or a body. It has the
-- owner's rights, since whoever may change those need not have any on these.
-- A row without a key may be in any lane.
CREATE OR REPLACE FUNCTION outbox.derive() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    true_lane smallint := coalesce(hashtext(NEW.key), NEW.lane) & 31;
    true_size integer := coalesce(octet_length(NEW.payload), octet_length(NEW.payload_binary), 0)
                         + coalesce(octet_length(NEW.headers::text), 0) + coalesce(octet_length(NEW.properties::text), 0);
BEGIN
    IF (NEW.lane NOT IN (OLD.lane, true_lane) OR NEW.size NOT IN (OLD.size, true_size))
        AND current_setting('session_replication_role') <> 'replica'
    THEN
        RAISE EXCEPTION 'outbox: lane and size follow from the other columns, so leave them out'
            USING ERRCODE = 'generated_always';
    ELSIF (NEW.lane, NEW.size) <> (true_lane, true_size) THEN
        UPDATE outbox.messages SET lane = true_lane, size = true_size
        WHERE id = NEW.id AND destination = NEW.destination;
        IF NOT FOUND THEN
            RAISE EXCEPTION 'outbox: the schema''s owner cannot update the lane and size of message %', NEW.id
                USING ERRCODE = 'insufficient_privilege', HINT = 'Look for row-level security or a trigger on outbox.messages.';
        END IF;
    END IF;
    RETURN NULL;
END
$$;
REVOKE EXECUTE ON FUNCTION outbox.derive() FROM PUBLIC;

-- The trigger's condition lets two changes through: to an unknown status, and
-- of a failed row to pending, which the first migration explains.
CREATE OR REPLACE FUNCTION outbox.revive() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.status <> 'pending' THEN
        RAISE EXCEPTION 'outbox: % is not a status', quote_literal(NEW.status)
            USING ERRCODE = 'check_violation', COLUMN = 'status';
    ELSIF current_setting('session_replication_role') <> 'replica' THEN
        UPDATE outbox.messages SET status = 'retrying', next_attempt_at = now()
        WHERE id = NEW.id AND destination = NEW.destination;
    END IF;
    RETURN NULL;
END
$$;

-- One statement, so that the table changes at once under a tool that opens no transaction.
DO $$
DECLARE
    doorbell "char" := (SELECT tgenabled FROM pg_trigger WHERE tgrelid = 'outbox.messages'::regclass AND tgname = 'doorbell');
BEGIN
    -- This lock holds no writer up, and a wait of over a second makes autovacuum give way.
    SET LOCAL lock_timeout = '5s';
    LOCK outbox.messages IN SHARE UPDATE EXCLUSIVE MODE;
    SET LOCAL lock_timeout = '250ms';

    -- Without defaults, a row that bypasses admit is refused, and not put in a wrong lane.
    ALTER TABLE outbox.messages
        ALTER lane DROP EXPRESSION,
        ALTER size DROP EXPRESSION,
        DROP CONSTRAINT messages_status_check,
        ADD properties jsonb,
        ADD route_deadline timestamptz;
    COMMENT ON COLUMN outbox.messages.route_deadline IS
        'Set while a row waits for its missing route, to when its attempts would run out.';

    -- A user's trigger may read the id before admit has run.
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'outbox.messages'::regclass AND tgtype & 7 = 7 AND tgname <> 'admit') THEN
        ALTER TABLE outbox.messages ALTER id DROP DEFAULT;
    END IF;

    -- Triggers fire in the order of their names, and a user's may set the key, so
    -- this one sorts last. The trigger admit remains the switch for its checks.
    CREATE TRIGGER "~admit" BEFORE INSERT ON outbox.messages
        FOR EACH ROW EXECUTE FUNCTION outbox.admit();
    CREATE OR REPLACE TRIGGER admit AFTER TRUNCATE ON outbox.messages
        FOR EACH STATEMENT WHEN (false) EXECUTE FUNCTION outbox.admit();

    -- An insert spends less if admit rings for it. This trigger remains the switch for that.
    IF doorbell IS NOT NULL THEN
        CREATE OR REPLACE TRIGGER doorbell AFTER TRUNCATE ON outbox.messages
            FOR EACH STATEMENT WHEN (NOT pg_try_advisory_xact_lock_shared(1869968482, 1))
            EXECUTE FUNCTION outbox.ring();
    END IF;
    IF doorbell = 'D' THEN
        ALTER TABLE outbox.messages DISABLE TRIGGER doorbell;
    END IF;

    -- A BEFORE trigger would make every mark lock its row first.
    CREATE TRIGGER derive AFTER UPDATE OF key, payload, payload_binary, headers, properties, lane, size ON outbox.messages
        FOR EACH ROW EXECUTE FUNCTION outbox.derive();
    CREATE OR REPLACE TRIGGER revive AFTER UPDATE OF status ON outbox.messages
        FOR EACH ROW WHEN (NEW.status <> ALL ('{sent,held,retrying,unconfirmed,dead,expired,discarded,scheduled}')
                           AND (NEW.status <> 'pending' OR OLD.status = ANY ('{dead,retrying}')))
        EXECUTE FUNCTION outbox.revive();

    -- Like a check or a generated column, they also hold under session_replication_role = replica.
    ALTER TABLE outbox.messages
        ENABLE ALWAYS TRIGGER "~admit", ENABLE ALWAYS TRIGGER derive, ENABLE ALWAYS TRIGGER revive;

    ALTER TABLE outbox.schema_migrations ALTER version SET DEFAULT 3;
    INSERT INTO outbox.schema_migrations DEFAULT VALUES;
END
$$;
