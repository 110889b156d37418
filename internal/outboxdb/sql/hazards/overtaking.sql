-- Whether, up to the seq $2, an unfinished row written after $3 lies ahead of one that was there by then.
SELECT coalesce(min(seq) FILTER (WHERE written > $3) <= max(seq) FILTER (WHERE written <= $3), false) FROM (
    SELECT seq, {{written}} AS written FROM outbox.messages
    WHERE destination = $1 AND status = 'pending' AND seq <= $2 AND replays = 0
    UNION ALL
    SELECT seq, {{written}} FROM outbox.messages
    WHERE destination = $1 AND status IN ('retrying', 'held', 'dead') AND seq <= $2 AND replays = 0
) unfinished
