-- For an operator to run. It moves the sequence past the unfinished rows of all destinations, and gives those
-- that NEWER chooses new seqs. cut is when the last row from before the sequence went back was written.
DO $$ DECLARE cut timestamptz; r record; BEGIN
    LOCK outbox.messages IN EXCLUSIVE MODE;
    SELECT greatest(max({{written}}) FILTER (WHERE seq > (SELECT {{last_seq}} FROM outbox.messages_seq_seq)),
                    (SELECT max({{noted_time}}) FROM outbox.lanes WHERE lane = -1 AND reopened_seq > 0)),
           setval('outbox.messages_seq_seq', greatest(max(seq), (SELECT last_value FROM outbox.messages_seq_seq)))
    INTO cut FROM outbox.messages WHERE status = 'pending' OR status IN ('retrying', 'held', 'dead');
    FOR r IN SELECT id, destination FROM outbox.messages WHERE (status = 'pending' OR status IN ('retrying', 'held', 'dead')) NEWER LOOP
        UPDATE outbox.messages SET seq = DEFAULT WHERE id = r.id AND destination = r.destination;
    END LOOP;
END $$;
