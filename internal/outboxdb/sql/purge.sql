-- Deletes up to $4 rows that have been final for longer than $3, starting from the time $2, and
-- lists those that it missed. The second test of the status spares a row that is replayed meanwhile.
-- If $5, and it has passed over more than $4 erased rows, it also gives a time that leaves out the others.
WITH chosen AS (
    SELECT ctid AS place, id, coalesce(sent_at, closed_at, created_at) AS final_at FROM outbox.messages
    WHERE destination = $1 AND status IN ('sent', 'discarded', 'expired', 'unconfirmed')
      AND coalesce(sent_at, closed_at, created_at) BETWEEN coalesce($2::timestamptz, '-infinity') AND now() - $3::interval
      -- Whatever the retention, an erased row stops repeats of its dedup_key for a week.
      AND (erased_at > now() - interval '7 days') IS NOT TRUE
      AND current_setting('relay.turn')::boolean
    ORDER BY coalesce(sent_at, closed_at, created_at) LIMIT $4::int
), gone AS (
    DELETE FROM outbox.messages
    WHERE status || '' IN ('sent', 'discarded', 'expired', 'unconfirmed') AND ctid = ANY (ARRAY(SELECT place FROM chosen))
    RETURNING id, coalesce(sent_at, closed_at, created_at) AS final_at
)
SELECT count(*), max(final_at),
       CASE WHEN count(*) < (SELECT count(*) FROM chosen) THEN ARRAY(SELECT id FROM chosen EXCEPT SELECT id FROM gone) END,
       CASE WHEN $5::boolean AND current_setting('relay.turn')::boolean THEN (
           SELECT coalesce(sent_at, closed_at, created_at) FROM outbox.messages
           WHERE destination = $1 AND status IN ('sent', 'discarded', 'expired', 'unconfirmed')
             AND coalesce(sent_at, closed_at, created_at) BETWEEN coalesce($2::timestamptz, '-infinity')
                 AND (SELECT CASE WHEN count(*) = $4::int THEN max(final_at) ELSE now() - $3::interval END FROM chosen)
             AND (erased_at > now() - interval '7 days') IS TRUE
           ORDER BY coalesce(sent_at, closed_at, created_at) DESC OFFSET $4::int LIMIT 1) END
FROM gone
