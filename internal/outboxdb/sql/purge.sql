-- Deletes up to $4 rows that have been final for longer than $3, starting from the time $2.
-- The outer test of the status spares a row that is replayed meanwhile.
WITH gone AS (
    DELETE FROM outbox.messages
    WHERE status || '' IN ('sent', 'discarded', 'expired', 'unconfirmed') AND ctid = ANY (ARRAY(
        SELECT ctid FROM outbox.messages
        WHERE destination = $1 AND status IN ('sent', 'discarded', 'expired', 'unconfirmed')
          AND coalesce(sent_at, closed_at, created_at) BETWEEN coalesce($2::timestamptz, '-infinity') AND now() - $3::interval
          AND current_setting('relay.turn')::boolean
        ORDER BY coalesce(sent_at, closed_at, created_at) LIMIT $4::int))
    RETURNING coalesce(sent_at, closed_at, created_at) AS final_at
)
SELECT count(*), max(final_at) FROM gone
