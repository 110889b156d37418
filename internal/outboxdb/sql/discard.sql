-- The next held row of each key becomes pending. A relay checks that row again, and frees the others as it goes.
changed AS (
    UPDATE outbox.messages SET status = 'discarded', closed_at = statement_timestamp(), {{chosen}} RETURNING lane, key, seq
), opened AS (
    UPDATE outbox.messages SET status = 'pending'
    WHERE destination || '' = $1 AND status || '' = 'held' AND id = ANY (ARRAY(
        SELECT first.id FROM (SELECT lane, key, min(seq) AS first FROM changed GROUP BY lane, key) k, LATERAL (
            SELECT id FROM outbox.messages
            WHERE destination = $1 AND lane = k.lane AND status = 'held' AND key = k.key AND seq > k.first AND seq <> ALL ($3::bigint[])
            ORDER BY seq LIMIT 1) first))
    RETURNING lane, seq
), reopened AS ({{reopen}})
