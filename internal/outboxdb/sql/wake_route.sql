-- Makes up to $5 rows of the lane $2 due, of those that await the topic $3 on the exchange $4.
UPDATE outbox.messages SET next_attempt_at = now()
WHERE status || '' = 'retrying' AND ctid = ANY (ARRAY(
    SELECT ctid FROM outbox.messages
    WHERE destination = $1 AND lane = $2 AND status = 'retrying' AND next_attempt_at > now()
      AND route_deadline IS NOT NULL AND topic = $3 AND coalesce(exchange, '') = $4
    ORDER BY next_attempt_at LIMIT $5::int))
