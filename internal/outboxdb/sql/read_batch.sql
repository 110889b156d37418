-- The first $4 rows of each claimed lane, of which due retries take half at most, and none in
-- the lanes of the bit set $7. The limits of $5 bytes and $6 rows cut the list short, which
-- leaves each lane an unbroken run from its start. Bodies over $8 bytes are not fetched.
SELECT id, seq, lane, topic, coalesce(exchange, ''), key, size > $8::bigint,
       CASE WHEN size <= $8::bigint THEN coalesce(payload_binary, convert_to(payload, 'UTF8')) END,
       coalesce(type, ''), coalesce(content_type, ''), headers::text, created_at, deliver_at,
       coalesce(expires_at <= statement_timestamp(), false), attempts, pushbacks, replays, status = 'retrying', coalesce(followed, false)
FROM (
    SELECT m.*, sum(m.size) OVER run AS bytes, row_number() OVER run AS n, lead(true) OVER run AS followed
    FROM unnest($2::smallint[], $3::bigint[]) c (lane, floor), LATERAL (
        (SELECT * FROM outbox.messages
         WHERE destination = $1 AND lane = c.lane AND status = 'retrying' AND next_attempt_at <= statement_timestamp()
         ORDER BY next_attempt_at LIMIT CASE WHEN ($7::bigint >> c.lane) & 1 = 0 THEN ($4::int + 1) / 2 ELSE 0 END)
        UNION ALL
        (SELECT * FROM outbox.messages
         WHERE destination = $1 AND lane = c.lane AND status = 'pending' AND seq >= c.floor
         ORDER BY seq LIMIT $4::int)
        LIMIT $4::int
    ) m
    WHERE c.lane = ANY (current_setting('relay.claimed')::smallint[])
    WINDOW run AS (ROWS UNBOUNDED PRECEDING)
) batch
WHERE n = 1 OR (bytes <= $5::bigint AND n <= $6::int)
