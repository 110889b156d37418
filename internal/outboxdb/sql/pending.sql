-- For each of the lanes $2 with pending rows at or above its floor $3: their first and last seq, how many, whether that
-- is an estimate, and the longest and the last row's wait. Past the first $4 rows, a lane is taken to be as dense up to its last.
SELECT c.lane, first, last, CASE WHEN n < $4::int THEN n ELSE round(n * (last - first + 1.0) / (reached - first + 1)) END::bigint,
       last > reached, waited, now() - greatest(least(tail.since, now()), 'epoch')
FROM unnest($2::smallint[], $3::bigint[]) c (lane, floor), LATERAL (
    SELECT count(*) AS n, min(seq) AS first, max(seq) AS reached, {{longest_wait}} AS waited
    FROM (SELECT seq, {{waiting_since}} AS since FROM outbox.messages
          WHERE destination = $1 AND lane = c.lane AND status = 'pending' AND seq >= c.floor
          ORDER BY seq LIMIT $4::int) sample
) counted, LATERAL (
    SELECT seq AS last, {{waiting_since}} AS since FROM outbox.messages
    WHERE destination = $1 AND lane = c.lane AND status = 'pending' AND seq >= counted.reached
    ORDER BY seq DESC LIMIT 1
) tail
