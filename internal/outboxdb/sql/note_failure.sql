-- Stores failed attempts, and counts the rows that took them. A row keeps its last ten failures.
-- One that someone changed by hand meanwhile keeps that change.
WITH changed AS (
    UPDATE outbox.messages m
    SET status = f.status, attempts = f.attempts, pushbacks = f.pushbacks, last_error = f.error,
        next_attempt_at = least(statement_timestamp() + f.wait, expires_at),
        route_deadline = CASE WHEN f.awaits_route THEN statement_timestamp() + f.wait END,
        failures = jsonb_path_query_array(coalesce(failures, '[]'), '$[last - 8 to last]')
            || jsonb_build_object('at', statement_timestamp(), 'outcome', f.outcome, 'error', f.error)
    FROM unnest($2::tid[], $3::bigint[], $4::text[], $5::int[], $6::int[], $7::text[], $8::interval[], $9::text[], $10::boolean[])
        f (place, seq, status, attempts, pushbacks, error, wait, outcome, awaits_route)
    WHERE m.ctid = f.place AND m.seq = f.seq AND m.destination || '' = $1
      AND CASE f.status WHEN 'unconfirmed' THEN m.status = f.status ELSE m.status IN ('pending', 'retrying') END
    RETURNING m.status = f.status AS took
)
SELECT count(*) FILTER (WHERE took) FROM changed
