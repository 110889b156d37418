-- A text that changes whenever the sequence may have gone back. The start time
-- is part of it because a restart also renames prepared transactions.
((SELECT token::text FROM outbox.epoch) || '/' || date_part('epoch', pg_postmaster_start_time())
    || '/' || pg_relation_filenode('outbox.messages_seq_seq'))
