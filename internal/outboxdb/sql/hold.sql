-- Locks the destination's holder row if it is free, and is the bidder's ($2), nobody's, or still
-- last renewed at $3. What the lock returns is newer than what the snapshot shows.
WITH locked AS MATERIALIZED (
    SELECT holder, receipts FROM outbox.lanes
    WHERE destination = $1 AND lane = -2 AND (holder IS NULL OR holder = $2 OR renewed_at = $3)
    FOR UPDATE SKIP LOCKED
)
SELECT true, EXISTS (SELECT FROM locked), coalesce((SELECT holder FROM locked), 0), coalesce((SELECT receipts FROM locked), 0),
       renewed_at, current_database()
FROM outbox.lanes WHERE destination = $1 AND lane = -2
