-- What a claim reads of a row. Only one of at most $2 bytes comes with its content.
m.ctid, m.id, m.seq, m.lane, m.topic, m.exchange, m.key, m.type, m.content_type, m.created_at, m.deliver_at,
m.expires_at <= statement_timestamp() IS TRUE, m.attempts, m.pushbacks, m.replays, m.size,
CASE WHEN m.size <= $2::bigint THEN m.payload END,
CASE WHEN m.size <= $2::bigint THEN m.payload_binary END,
CASE WHEN m.size <= $2::bigint THEN m.headers::text END,
CASE WHEN m.size <= $2::bigint THEN m.properties::text END
