-- Up to $4 due retries of each of the lanes $3 that is claimed, and how long each still awaits its
-- route. An operator's retry clears the attempts, which ends that wait.
SELECT found.*
FROM unnest($3::smallint[]) c (lane), LATERAL (
    SELECT CASE WHEN m.attempts > 0 AND isfinite(m.route_deadline) THEN m.route_deadline - statement_timestamp() END,
           {{row_columns}}
    FROM outbox.messages m
    WHERE m.destination = $1 AND m.lane = c.lane AND m.status = 'retrying' AND m.next_attempt_at <= statement_timestamp()
    ORDER BY m.next_attempt_at LIMIT $4::int
) found
WHERE c.lane = ANY (current_setting('relay.claimed')::smallint[])
