-- The next held row of each key becomes pending. A relay checks that row again, and frees the others as it goes.
-- Discarding a replay gives up only that, and leaves a sent row.
changed AS (
    UPDATE outbox.messages
    SET status = CASE WHEN first_sent_at IS NULL THEN 'discarded' ELSE 'sent' END, sent_at = coalesce(first_sent_at, sent_at),
        closed_at = CASE WHEN first_sent_at IS NULL THEN statement_timestamp() END,
    {{chosen}} RETURNING lane, key, seq
), opened AS (
    UPDATE outbox.messages SET status = 'pending'
    WHERE destination || '' = $1 AND status || '' = 'held' AND id = ANY (ARRAY(
        SELECT first.id FROM (SELECT lane, key, min(seq) AS first FROM changed GROUP BY lane, key) k, LATERAL (
            SELECT id FROM outbox.messages
            WHERE destination = $1 AND lane = k.lane AND status = 'held' AND key = k.key AND seq > k.first
              AND seq <> ALL (ARRAY(SELECT seq FROM changed))
            ORDER BY seq LIMIT 1) first))
    RETURNING lane, seq
), reopened AS ({{reopen}})
