-- Deletes up to $4 rows that have been final for longer than $3, starting from the time $2, and
-- lists those that it missed. The second test of the status spares a row that is replayed meanwhile.
WITH chosen AS (
    SELECT ctid AS place, id FROM outbox.messages
    WHERE destination = $1 AND status IN ('sent', 'discarded', 'expired', 'unconfirmed')
      AND coalesce(sent_at, closed_at, created_at) BETWEEN coalesce($2::timestamptz, '-infinity') AND now() - $3::interval
      -- Where nothing is retained, an erased row still stops repeats of its dedup_key for a week.
      AND ($3::interval = '0' AND erased_at > now() - interval '7 days') IS NOT TRUE
      AND current_setting('relay.turn')::boolean
    ORDER BY coalesce(sent_at, closed_at, created_at) LIMIT $4::int
), gone AS (
    DELETE FROM outbox.messages
    WHERE status || '' IN ('sent', 'discarded', 'expired', 'unconfirmed') AND ctid = ANY (ARRAY(SELECT place FROM chosen))
    RETURNING id, coalesce(sent_at, closed_at, created_at) AS final_at
)
SELECT count(*), max(final_at),
       CASE WHEN count(*) < (SELECT count(*) FROM chosen) THEN ARRAY(SELECT id FROM chosen EXCEPT SELECT id FROM gone) END
FROM gone
