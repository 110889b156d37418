-- The highest seq and the latest time of writing among the destination's unfinished rows that lie beyond the
-- sequence, or NULLs. Pending rows take a probe for each lane. No index orders the others by seq, so theirs is
-- read through, and $2 of those found are looked at. A replay has had its first arrival, and does not count.
WITH drawn AS MATERIALIZED (SELECT {{last_seq}} AS seq FROM outbox.messages_seq_seq)
SELECT max(seq), max(written) FROM (
    SELECT m.* FROM generate_series(0, 31) l (lane), LATERAL (
        SELECT seq, {{written}} AS written FROM outbox.messages
        WHERE destination = $1 AND lane = l.lane AND status = 'pending' AND seq > (SELECT seq FROM drawn) AND replays = 0
        ORDER BY seq DESC LIMIT 1) m
    UNION ALL (
        SELECT seq, {{written}} FROM outbox.messages
        WHERE destination = $1 AND status IN ('retrying', 'held', 'dead') AND seq > (SELECT seq FROM drawn) AND replays = 0
        ORDER BY status, lane LIMIT $2::bigint)
) beyond
