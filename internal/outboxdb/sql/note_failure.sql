-- Stores a failed attempt on a row whose status is among $10. A row keeps its last ten failures.
UPDATE outbox.messages
SET status = $4, attempts = $5, pushbacks = $6, last_error = $7,
    next_attempt_at = least(statement_timestamp() + $8::interval, expires_at),
    failures = jsonb_path_query_array(coalesce(failures, '[]'), '$[last - 8 to last]')
        || jsonb_build_object('at', statement_timestamp(), 'outcome', $9::text, 'error', $7::text)
WHERE destination = $1 AND id = $2 AND seq <= $3 AND status || '' = ANY ($10::text[])
