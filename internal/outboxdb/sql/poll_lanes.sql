-- Each lane's first pending seq, the wait for its first retry, and whether it has a pending row beyond the sequence.
-- $2 and $3 are the relay's floors and their generations. A lane that was reopened once has noted how far back to look.
-- Waits are cut off at a day, which also keeps infinity out of the subtraction.
SELECT l.lane, l.generation, l.floor, coalesce(head.seq, 0),
       (SELECT least(greatest(next_attempt_at, now()), now() + interval '1 day') - now() FROM outbox.messages
        WHERE destination = $1 AND lane = l.lane AND status = 'retrying'
        ORDER BY next_attempt_at LIMIT 1),
       head.seq IS NOT NULL AND (
           SELECT seq FROM outbox.messages
           WHERE destination = $1 AND lane = l.lane AND status = 'pending' AND replays = 0
             AND seq > (SELECT {{last_seq}} FROM outbox.messages_seq_seq)
           ORDER BY seq LIMIT 1) IS NOT NULL
FROM (
    SELECT lane, generation, CASE generation - ($3::bigint[])[lane + 1]
        WHEN 0 THEN ($2::bigint[])[lane + 1]
        WHEN 1 THEN least(($2::bigint[])[lane + 1], reopened_seq)
        ELSE 0 END AS floor
    FROM outbox.lanes WHERE destination = $1 AND lane BETWEEN 0 AND 31
) l LEFT JOIN LATERAL (
    SELECT seq FROM outbox.messages WHERE destination = $1 AND lane = l.lane AND status = 'pending' AND seq >= l.floor
    ORDER BY seq LIMIT 1
) head ON true
