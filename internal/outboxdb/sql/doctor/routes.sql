-- Each part follows one index and stops, so the cost does not grow with the
-- table. Discarded and expired rows name routes that someone has given up.
SELECT topic, coalesce(exchange, ''), status, count(*), coalesce(min(left(last_error, 300)), '') FROM (
    SELECT m.* FROM unnest('{dead,retrying,held}'::text[]) s (status), LATERAL (
        SELECT topic, exchange, status, last_error FROM outbox.messages
        WHERE destination = $1 AND status = s.status AND status IN ('retrying', 'held', 'dead') ORDER BY lane LIMIT 500) m
    UNION ALL
    SELECT m.* FROM generate_series(0, $2::int - 1) l (lane), LATERAL (
        SELECT topic, exchange, status, last_error FROM outbox.messages
        WHERE destination = $1 AND lane = l.lane AND status = 'pending' ORDER BY seq LIMIT 50) m
    UNION ALL (
        SELECT topic, exchange, status, last_error FROM outbox.messages
        WHERE destination = $1 AND status = 'scheduled' ORDER BY deliver_at LIMIT 500)
    UNION ALL (
        SELECT topic, exchange, CASE WHEN erased_at IS NULL THEN status ELSE 'discarded' END, last_error FROM outbox.messages
        WHERE destination = $1 AND {{is_final}}
        ORDER BY coalesce(sent_at, closed_at, created_at) DESC LIMIT 1000)
) sample
WHERE status NOT IN ('discarded', 'expired')
GROUP BY 1, 2, 3
ORDER BY array_position('{dead,retrying,held,pending,scheduled}', status::text), count(*) DESC, 1, 2
