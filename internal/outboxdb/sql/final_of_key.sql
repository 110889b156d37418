-- A key's final rows before @seq, the newest first. The index on keys is divided into
-- eras of 2^18 seqs. This steps back through those that have rows, and looks for the key in each.
WITH RECURSIVE eras (era) AS (
    SELECT (@seq::bigint >> 18) + 1
    UNION ALL
    SELECT (SELECT seq >> 18 FROM outbox.messages WHERE {{is_final}} AND key IS NOT NULL AND seq >> 18 < era
            ORDER BY seq >> 18 DESC LIMIT 1)
    FROM eras WHERE era IS NOT NULL
)
SELECT m.* FROM eras, LATERAL (
    SELECT {{searched_columns}} FROM outbox.messages
    WHERE {{is_final}} AND seq >> 18 = era AND key = @key::text AND seq < @seq::bigint
    ORDER BY seq DESC LIMIT @budget::bigint) m
