-- A look: the pending rows of the lanes $3 from the seq $4 on, less the seqs $5 that the claim
-- has read already and the keys $6 that it leaves for later. Each lane has a scan of its own:
-- before PostgreSQL 17, an ordered one with lane = ANY walks all of the destination's entries.
SELECT found.*
FROM unnest($3::smallint[]) c (lane),
LATERAL (
    SELECT {{row_columns}}
    FROM outbox.messages m
    WHERE m.destination = $1 AND m.lane = c.lane AND m.status = 'pending' AND m.seq >= $4
      AND NOT m.seq <@ $5::int8multirange AND m.key = ANY ($6::text[]) IS NOT TRUE
    ORDER BY m.seq LIMIT $7::int
) found
LIMIT $7::int
