-- The columns of Stamp, for the sequences $1 and their tables of messages $2 and of pauses $3.
-- It locks only the sequences, and one statement serves every schema.
SELECT coalesce(CASE WHEN has_sequence_privilege(sequence, 'SELECT') THEN pg_sequence_last_value(sequence) END, 0),
       {{writes}}
FROM unnest($1::oid[], $2::oid[], $3::oid[]) WITH ORDINALITY o (sequence, messages, pauses, n)
ORDER BY n
