-- Locks those of the lanes $2 that are free. One whose floor no longer holds, by
-- its generation $3 or the epoch $4, is passed over like a locked one. The
-- setting hands the list to the next statements within one round trip.
SELECT set_config('relay.claimed', coalesce(array_agg(lane), '{}')::text, true)::int[], clock_timestamp()
FROM (
    SELECT lane FROM outbox.lanes
    WHERE destination = $1 AND lane = ANY ($2::int[])
      AND generation = ($3::bigint[])[array_position($2::int[], lane::int)] AND {{epoch}} = $4
    FOR UPDATE SKIP LOCKED
) locked
