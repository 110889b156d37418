-- The claimed lanes that have a row which could hold its key, as a bit set. Usually
-- none has, which saves asking key by key.
SELECT coalesce(bit_or(1::bigint << c.lane), 0)
FROM unnest('{retrying,held,dead}'::text[]) s (status),
     unnest(current_setting('relay.claimed')::smallint[]) c (lane),
LATERAL (SELECT FROM outbox.messages m
         WHERE m.destination = $1 AND m.status = s.status AND m.lane = c.lane AND m.status IN ('retrying', 'held', 'dead')
         ORDER BY key LIMIT 1) one
