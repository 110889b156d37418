-- inbox.parked as a queue: triggers keep a short list of the messages that may
-- be next in their key, so that finding one does not walk those that wait.
-- No table is rewritten or indexed. 0002_checks.sql explains the queries' form.
--
-- The rule: a message with a run_after has an entry in inbox.ready, or else the
-- message before it in its key will make one when it is deleted. Entries are
-- only hints, which inbox.take checks. None is shared between writers, so an
-- arrival never waits for a handler.

ALTER TABLE inbox.schema_migrations ALTER version SET DEFAULT 3;

ALTER TABLE inbox.parked
    -- Of the latest inbox.take, until inbox.fail. Only a key's first message has one.
    ADD receipt uuid,
    -- The message's own time, where that was ahead of the database's clock.
    ADD future_time timestamptz,
    SET (autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = off);

CREATE TABLE inbox.ready (
    id         bigint NOT NULL, -- in inbox.parked
    writer     xid8 NOT NULL DEFAULT pg_current_xact_id(),
    consumer   text COLLATE "C" NOT NULL,
    key_digest bytea,
    due        timestamptz,     -- NULL: at once
    -- Nothing of the key lies before it. That spares a walk of the key's dead index entries.
    is_first   boolean NOT NULL DEFAULT false,
    -- It stands for whichever message follows a deleted one.
    is_gap     boolean NOT NULL DEFAULT false,
    PRIMARY KEY (id, writer)
) WITH (autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = off);

CREATE INDEX ready_in_turn ON inbox.ready (consumer, writer, id);
CREATE INDEX ready_by_time ON inbox.ready (consumer, due) WHERE due IS NOT NULL;
CREATE INDEX ready_gaps ON inbox.ready (key_digest) WHERE is_gap;

-- The key's first message with at least this id. Both inbox.take and the triggers
-- call it, and Postgres plans a query anew whenever its search_path differs.
CREATE FUNCTION inbox.first_from(consumer text, key_digest bytea, id bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    RETURN (SELECT p.id FROM inbox.parked p
            WHERE p.consumer = consumer AND (sha256(p.key), p.id) >= (key_digest, id) AND sha256(p.key) <= key_digest
            ORDER BY sha256(p.key), p.id LIMIT 1);
END
$$;

-- Whether the message can rely on the one before it in its key, or NULL if there
-- is none. True holds that one until the caller commits, so that whoever deletes
-- it sees the caller's work. False means that it is being taken or deleted now.
CREATE FUNCTION inbox.hold_previous(consumer text, key_digest bytea, id bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    previous tid;
BEGIN
    SELECT p.ctid INTO previous FROM inbox.parked p
    WHERE p.consumer = consumer AND (sha256(p.key), p.id) < (key_digest, id) AND sha256(p.key) >= key_digest
    ORDER BY sha256(p.key) DESC, p.id DESC LIMIT 1;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    PERFORM FROM inbox.parked p WHERE p.ctid = previous FOR KEY SHARE SKIP LOCKED;
    RETURN FOUND;
END
$$;

CREATE FUNCTION inbox.add_entry(id bigint, consumer text, key_digest bytea, due timestamptz, is_first boolean, is_gap boolean DEFAULT false)
RETURNS void
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    INSERT INTO inbox.ready AS r (id, consumer, key_digest, due, is_first, is_gap)
    VALUES (id, consumer, key_digest, CASE WHEN due > clock_timestamp() THEN due END, is_first, is_gap)
    ON CONFLICT ON CONSTRAINT ready_pkey DO UPDATE SET due = excluded.due, is_first = excluded.is_first, is_gap = excluded.is_gap;
    IF NOT FOUND THEN
        PERFORM inbox.raise_skipped('INSERT', 'inbox.ready');
    END IF;
END
$$;

-- Entries that are locked are being used up by inbox.take.
CREATE FUNCTION inbox.drop_entries(id bigint) RETURNS void
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    DELETE FROM inbox.ready WHERE ctid = ANY (ARRAY(
        SELECT r.ctid FROM inbox.ready r WHERE r.id BETWEEN id AND id ORDER BY r.id FOR UPDATE SKIP LOCKED));
END
$$;

-- The triggers run as the owner, since consumers of version 1 have no grant on inbox.ready.
CREATE FUNCTION inbox.note_written() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    digest   bytea := sha256(NEW.key);
    is_first boolean := digest IS NULL OR coalesce(NEW.receipt, OLD.receipt) IS NOT NULL;
BEGIN
    IF TG_OP = 'UPDATE' THEN
        PERFORM inbox.drop_entries(NEW.id);
    END IF;
    IF NEW.run_after IS NOT NULL AND (is_first OR inbox.hold_previous(NEW.consumer, digest, NEW.id) IS NOT TRUE) THEN
        PERFORM inbox.add_entry(NEW.id, NEW.consumer, digest, NEW.run_after, is_first);
    END IF;
    RETURN NULL;
END
$$;

CREATE FUNCTION inbox.note_deleted() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    gone      record;
    following bigint;
    consumer  text;
    digest    bytea;
BEGIN
    -- Only each key's lowest id counts: a message behind it is the first that may be free.
    FOR gone IN SELECT d.id, d.consumer, sha256(d.key) AS digest, d.receipt IS NOT NULL AS was_first FROM deleted d ORDER BY 2, 3, 1 LOOP
        PERFORM inbox.drop_entries(gone.id);
        CONTINUE WHEN gone.digest IS NULL OR (gone.consumer = consumer AND gone.digest = digest);
        consumer := gone.consumer;
        digest := gone.digest;
        following := inbox.first_from(consumer, digest, gone.id);
        -- Above read committed, a message may have come that this transaction cannot see.
        IF following IS NOT NULL OR current_setting('transaction_isolation') <> 'read committed' THEN
            PERFORM inbox.add_entry(coalesce(following, gone.id), consumer, digest, NULL, gone.was_first, following IS NULL);
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

CREATE FUNCTION inbox.note_truncated() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM inbox.ready WHERE true; -- pg-safeupdate refuses one without a condition
    RETURN NULL;
END
$$;

CREATE TRIGGER note_written AFTER INSERT OR UPDATE OF run_after ON inbox.parked FOR EACH ROW EXECUTE FUNCTION inbox.note_written();
CREATE TRIGGER note_deleted AFTER DELETE ON inbox.parked REFERENCING OLD TABLE AS deleted EXECUTE FUNCTION inbox.note_deleted();
CREATE TRIGGER note_truncated AFTER TRUNCATE ON inbox.parked EXECUTE FUNCTION inbox.note_truncated();
ALTER TABLE inbox.parked
    ENABLE ALWAYS TRIGGER note_written, ENABLE ALWAYS TRIGGER note_deleted, ENABLE ALWAYS TRIGGER note_truncated;

-- Deletes gaps that nothing follows. Only inbox.take uses entries up, and not every consumer calls it.
CREATE FUNCTION inbox.drop_gaps() RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    deleted integer;
BEGIN
    PERFORM inbox.require_every_row('inbox.parked', 'inbox.ready');
    DELETE FROM inbox.ready WHERE ctid = ANY (ARRAY(
        SELECT r.ctid FROM inbox.ready r WHERE r.is_gap AND inbox.first_from(r.consumer, r.key_digest, r.id) IS NULL
        ORDER BY r.key_digest LIMIT 10000 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted;
END
$$;

-- Makes the entries that are missing, as after a load with the triggers off, and
-- returns how many. It reads all of the consumer's messages, and locks none.
CREATE FUNCTION inbox.rescue(consumer text) RETURNS integer
LANGUAGE plpgsql SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
#variable_conflict use_variable
DECLARE
    added integer;
BEGIN
    PERFORM inbox.require_every_row('inbox.parked', 'inbox.ready');
    INSERT INTO inbox.ready (id, consumer, key_digest)
    SELECT m.id, consumer, m.digest
    FROM (SELECT p.id, p.run_after, sha256(p.key) AS digest, lag(sha256(p.key)) OVER (ORDER BY sha256(p.key), p.id) AS previous
          FROM inbox.parked p WHERE p.consumer = consumer) m
    WHERE m.run_after IS NOT NULL AND (m.digest = m.previous) IS NOT TRUE
      AND (SELECT r.id FROM inbox.ready r WHERE r.id BETWEEN m.id AND m.id ORDER BY r.id LIMIT 1) IS NULL;
    GET DIAGNOSTICS added = ROW_COUNT;
    RETURN added;
END
$$;

-- Whoever may work on the messages may work on their entries.
DO $$
DECLARE
    role text;
BEGIN
    FOR role IN
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl) WHERE oid = 'inbox.parked'::regclass AND privilege_type = 'DELETE'
    LOOP
        EXECUTE 'GRANT SELECT, INSERT, UPDATE, DELETE ON inbox.ready TO ' || role;
    END LOOP;
END
$$;
GRANT EXECUTE ON FUNCTION inbox.first_from, inbox.hold_previous, inbox.add_entry, inbox.drop_gaps, inbox.rescue TO PUBLIC;

INSERT INTO inbox.schema_migrations DEFAULT VALUES;
