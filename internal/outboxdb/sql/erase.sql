-- Empties the rows with the ids $2 for the action $3. An unfinished row ends as a discard would end it, and frees
-- the next held row of its key. A final row keeps its status and its time.
WITH chosen AS MATERIALIZED (
    SELECT id, lane, key, seq, NOT {{is_final}} AS unfinished FROM outbox.messages
    WHERE id = ANY ($2::uuid[]) AND destination || '' = $1 AND erased_at IS NULL
), changed AS (
    UPDATE outbox.messages
    SET status = CASE WHEN {{is_final}} THEN status WHEN first_sent_at IS NULL THEN 'discarded' ELSE 'sent' END,
        sent_at = coalesce(sent_at, first_sent_at),
        closed_at = CASE WHEN {{is_final}} OR first_sent_at IS NOT NULL THEN closed_at ELSE now() END,
        erased_at = now(), expires_at = least(expires_at, now()),
        topic = CASE WHEN strpos(lower(topic), lower(nullif(key, '') COLLATE "default")) > 0 THEN '[erased]' ELSE topic END,
        key = NULL, payload = NULL, payload_binary = NULL, headers = NULL, size = 0, exchange = NULL, type = NULL,
        content_type = NULL, properties = NULL, last_error = NULL, failures = NULL, action_ids = action_ids || $3::bigint
    WHERE id = ANY ($2::uuid[]) AND destination || '' = $1 AND erased_at IS NULL
    RETURNING id
), opened AS (
    UPDATE outbox.messages SET status = 'pending'
    WHERE destination || '' = $1 AND status || '' = 'held' AND id = ANY (ARRAY(
        SELECT first.id FROM (SELECT lane, key, min(seq) AS first FROM chosen WHERE unfinished GROUP BY lane, key) k, LATERAL (
            SELECT id FROM outbox.messages
            WHERE destination = $1 AND lane = k.lane AND status = 'held' AND key = k.key AND seq > k.first AND id <> ALL ($2::uuid[])
            ORDER BY seq LIMIT 1) first))
    RETURNING lane, seq
), reopened AS ({{reopen}})
UPDATE outbox.actions SET messages = messages + (SELECT count(*) FROM changed) WHERE id = $3::bigint
