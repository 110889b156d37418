-- Refuses a schema in which someone else uses an outbox's names, and drops the
-- functions that outlasted the tables of an earlier installation.
DO $$
DECLARE
    home oid := to_regnamespace('outbox');
    was_here boolean := EXISTS (SELECT FROM pg_proc
        WHERE pronamespace = home AND proname = 'refuse_size' AND proargnames = '{what,size,most}');
    taken text;
    leftovers text;
BEGIN
    IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass('outbox.lanes') AND attname = 'reopened_seq') THEN
        RAISE EXCEPTION 'the schema % already has an outbox', home::regnamespace USING ERRCODE = 'duplicate_table';
    END IF;

    SELECT string_agg(name, ', ' ORDER BY name) INTO taken FROM (
        SELECT relname::text FROM pg_class WHERE relnamespace = home
            AND relname = ANY ('{actions,epoch,lanes,messages,messages_pkey,messages_seq_seq,pauses,schema_migrations}')
        UNION
        SELECT proname || '()' FROM pg_proc WHERE pronamespace = home AND NOT was_here
            AND proname = ANY ('{admit,derive,derive_id,enqueue,enqueue_v1,has_payload,is_erased,keep_erased,refuse_size,revive,ring,skip_known_version,uuid_v7}')) used (name);
    IF taken IS NOT NULL THEN
        RAISE EXCEPTION 'the schema % is no outbox, and already has %; give the outbox a schema of its own', home::regnamespace, taken
            USING ERRCODE = 'duplicate_object';
    END IF;

    SELECT string_agg(oid::regprocedure::text, ', ') INTO leftovers FROM pg_proc
    WHERE was_here AND pronamespace = home AND proname || '(' || oidvectortypes(proargtypes) || ')' LIKE ANY (ARRAY[
        'admit()', 'derive()', 'revive()', 'ring()', 'skip_known_version()', 'uuid_v7()', 'derive_id(text, text)',
        'has_payload(uuid, text, bytea)', 'is_erased(uuid, text)', 'keep_erased()',
        'refuse_size(text, bigint, bigint)', 'enqueue(text, %, text, jsonb, text, boolean, uuid, text, text, bytea, %)',
        'enqueue_v1(text, %, text, jsonb, text, boolean, uuid, text, text, bytea, %)']);
    IF leftovers IS NOT NULL THEN
        EXECUTE 'DROP FUNCTION ' || leftovers;
    END IF;
END
$$;
