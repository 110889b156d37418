-- Erased messages, and what enqueue asks for writers who may read no payload. No row is read or rewritten.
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

-- An erased row is final and past its expires_at, which every binary respects. This keeps it so.
CREATE OR REPLACE FUNCTION outbox.keep_erased() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.status <> ALL ('{sent,discarded,expired,unconfirmed}')
        OR (NEW.erased_at, NEW.expires_at) IS DISTINCT FROM (OLD.erased_at, OLD.expires_at)
        OR num_nonnulls(NEW.key, NEW.payload, NEW.payload_binary, NEW.headers, NEW.properties) > 0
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
