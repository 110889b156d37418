-- A look: the pending rows of the lanes $3 from the seq $4 on, less the seqs $5 that the claim
-- has read already and the keys $6 that it leaves for later. One scan is cheaper than one a lane.
SELECT {{row_columns}}
FROM outbox.messages m
WHERE m.destination = $1 AND m.lane = ANY ($3::smallint[]) AND m.status = 'pending' AND m.seq >= $4
  AND NOT m.seq <@ $5::int8multirange AND m.key = ANY ($6::text[]) IS NOT TRUE
ORDER BY m.lane, m.seq LIMIT $7::int
