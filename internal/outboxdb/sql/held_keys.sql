-- Up to $4 keys after ($2, $3) that have held rows, and when the first of each was written.
-- The recursion hops from key to key, so a key costs the same however many rows it holds.
WITH RECURSIVE held AS (
    (SELECT lane, key, created_at FROM outbox.messages
     WHERE destination = $1 AND status = 'held' AND (lane, key) > ($2::smallint, $3::text) AND key IS NOT NULL
     ORDER BY lane, key, seq LIMIT 1)
    UNION ALL
    SELECT next.* FROM held, LATERAL (
        SELECT lane, key, created_at FROM outbox.messages
        WHERE destination = $1 AND status = 'held' AND (lane, key) > (held.lane, held.key) AND key IS NOT NULL
        ORDER BY lane, key, seq LIMIT 1) next
)
SELECT * FROM held LIMIT $4::int
