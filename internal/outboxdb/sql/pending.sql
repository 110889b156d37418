-- The pending rows of the lanes $2 at or above the floors $3: how many, whether that is an estimate, and
-- the longest wait. Past the first $4 rows, a lane is taken to be as dense up to its last pending row.
SELECT coalesce(sum(CASE WHEN n < $4::int THEN n ELSE round(n * (last - first + 1.0) / (reached - first + 1)) END), 0)::bigint,
       coalesce(bool_or(last > reached), false), {{longest_wait}}
FROM unnest($2::smallint[], $3::bigint[]) c (lane, floor), LATERAL (
    SELECT count(*) AS n, min(seq) AS first, max(seq) AS reached, min(since) AS since
    FROM (SELECT seq, {{waiting_since}} AS since FROM outbox.messages
          WHERE destination = $1 AND lane = c.lane AND status = 'pending' AND seq >= c.floor
          ORDER BY seq LIMIT $4::int) sample
) counted, LATERAL (
    SELECT seq AS last FROM outbox.messages
    WHERE destination = $1 AND lane = c.lane AND status = 'pending' AND seq >= counted.reached
    ORDER BY seq DESC LIMIT 1
) tail
