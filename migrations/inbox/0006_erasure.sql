-- Erased messages. This file takes no lock that a consumer waits for.
-- One statement, so that a tool that opens no transaction applies all of it or nothing.
DO $erasure$ BEGIN

-- One row for each `relay inbox erase`. It says nothing of the messages but their number.
CREATE TABLE inbox.erasures (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at       timestamptz NOT NULL DEFAULT clock_timestamp(),
    actor    text NOT NULL, -- the name that the operator gave
    role     text NOT NULL DEFAULT session_user,
    reason   text,
    messages bigint NOT NULL DEFAULT 0
);

-- An erased message leaves a claim with this time and no digest. Every version of the
-- inbox takes any body under its id for a duplicate, and never lets the claim expire.
CREATE FUNCTION inbox.erased_time() RETURNS timestamptz
LANGUAGE sql IMMUTABLE
RETURN timestamptz '9999-01-01 00:00Z';
GRANT EXECUTE ON FUNCTION inbox.erased_time TO PUBLIC;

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
    -- An erasure takes this lock alone, so it either sees this copy or has left its claim.
    PERFORM pg_advisory_xact_lock_shared(1768841839, 2);
    -- It was erased; or a rival ran it meanwhile, or a commit that seemed to fail did not.
    IF EXISTS (
        SELECT FROM inbox.claims c
        WHERE c.message_id = message_id AND c.consumer = consumer
          AND (c.claimed_at = inbox.erased_time() OR reason IN ('failed', 'crashed') AND coalesce(c.body_sha256, digest) = digest)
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

-- Whoever may discard messages may erase them.
DO $$
DECLARE
    role text;
BEGIN
    FOR role IN
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl) WHERE oid = 'inbox.parked'::regclass AND privilege_type = 'DELETE'
    LOOP
        EXECUTE 'GRANT SELECT, INSERT (actor, reason), UPDATE (messages) ON inbox.erasures TO ' || role;
    END LOOP;
END
$$;

ALTER TABLE inbox.schema_migrations ALTER version SET DEFAULT 6;
INSERT INTO inbox.schema_migrations DEFAULT VALUES;

END $erasure$;
