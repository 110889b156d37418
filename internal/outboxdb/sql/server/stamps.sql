-- The columns of Stamp, for the sequences $1 and their tables of messages $2 and of pauses $3.
-- It locks only the sequences, and one statement serves every schema.
SELECT coalesce(CASE WHEN has_sequence_privilege(sequence, 'SELECT') THEN pg_sequence_last_value(sequence) END, 0),
       pg_stat_get_tuples_inserted(messages) + pg_stat_get_tuples_updated(messages) + pg_stat_get_tuples_deleted(messages)
       + pg_stat_get_tuples_inserted(pauses) + pg_stat_get_tuples_deleted(pauses)
FROM unnest($1::oid[], $2::oid[], $3::oid[]) WITH ORDINALITY o (sequence, messages, pauses, n)
ORDER BY n
