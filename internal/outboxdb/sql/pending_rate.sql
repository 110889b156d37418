-- How many of the pending rows were written a second, over the last minute. If all of
-- a lane's newest $2 are that recent, their pace stands for the whole minute.
SELECT coalesce(sum(recent / CASE WHEN recent < $2::int THEN 60 ELSE greatest(date_part('epoch', span), 1) END), 0)
FROM generate_series(0, 31) l (n), LATERAL (
    SELECT count(*) FILTER (WHERE since > now() - interval '1 minute') AS recent, {{longest_wait}} AS span FROM (
        SELECT created_at AS since FROM outbox.messages
        WHERE destination = $1 AND lane = l.n::smallint AND status = 'pending' AND seq >= (
            -- The first pending row. Below it lie only the index entries of sent rows.
            SELECT seq FROM outbox.messages WHERE destination = $1 AND lane = l.n::smallint AND status = 'pending' ORDER BY seq LIMIT 1)
        ORDER BY seq DESC LIMIT $2::int) newest) lanes
