-- The first pending rows of each cursor whose lane is claimed. A cursor without a key
-- takes every key but the hot ones, $8.
SELECT c.n, found.*
FROM unnest($3::smallint[], $4::bigint[], $5::bigint[], $6::text[], $7::int[]) WITH ORDINALITY c (lane, first, last, key, rows, n),
LATERAL (
    SELECT {{row_columns}}
    FROM outbox.messages m
    WHERE m.destination = $1 AND m.lane = c.lane AND m.status = 'pending' AND m.seq BETWEEN c.first AND c.last
      AND CASE WHEN c.key IS NULL THEN m.key = ANY ($8::text[]) IS NOT TRUE ELSE m.key = c.key END
    ORDER BY m.seq LIMIT c.rows
) found
WHERE c.lane = ANY ((SELECT current_setting('relay.claimed')::smallint[])::smallint[])
