-- Whether a claimed lane has a row that could hold its key. Usually none has, which saves asking key by key.
SELECT EXISTS (
    SELECT FROM unnest('{retrying,held,dead}'::text[]) s (status),
                unnest(current_setting('relay.claimed')::smallint[]) c (lane),
    LATERAL (SELECT FROM outbox.messages m
             WHERE m.destination = $1 AND m.status = s.status AND m.lane = c.lane AND m.status IN ('retrying', 'held', 'dead')
             ORDER BY key LIMIT 1) one)
