-- Up to $2 rows of the key $1, in every destination and status. One statement, so that
-- none is missed as it moves. final_of_key.sql explains the eras.
WITH RECURSIVE eras (era) AS (
    SELECT 9223372036854775807
    UNION ALL
    SELECT (SELECT seq >> 18 FROM outbox.messages WHERE {{is_final}} AND key IS NOT NULL AND seq >> 18 < era
            ORDER BY seq >> 18 DESC LIMIT 1)
    FROM eras WHERE era IS NOT NULL
)
SELECT {{erasable}} FROM outbox.messages
WHERE status = 'pending' AND lane = (hashtext($1::text COLLATE "C") & 31)::smallint AND key = $1::text
UNION ALL
SELECT {{erasable}} FROM outbox.messages WHERE status = 'scheduled' AND key = $1::text
UNION ALL
SELECT {{erasable}} FROM outbox.messages WHERE status IN ('retrying', 'held', 'dead') AND key = $1::text
UNION ALL
SELECT m.* FROM eras, LATERAL (
    SELECT {{erasable}} FROM outbox.messages WHERE {{is_final}} AND seq >> 18 = era AND key = $1::text OFFSET 0) m
LIMIT $2::bigint
