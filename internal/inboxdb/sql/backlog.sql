-- What the inbox holds for the consumer $1, or for each if that is empty. It reads all of their messages.
-- A message is held if an earlier one of its key is parked or retrying.
WITH messages AS NOT MATERIALIZED (
    SELECT id, consumer, key, parked_at, run_after IS NULL AS is_parked, run_after IS NULL OR reason <> 'waiting' AS has_failed
    FROM inbox.parked WHERE $1::text IN ('', consumer)),
failed_keys AS (
    SELECT consumer, key, min(id) AS first FROM messages WHERE has_failed AND key IS NOT NULL GROUP BY 1, 2),
totals AS (
    SELECT m.consumer,
           count(*) FILTER (WHERE NOT has_failed AND (m.id > f.first) IS NOT TRUE) AS waiting,
           count(*) FILTER (WHERE has_failed AND NOT is_parked) AS retrying,
           count(*) FILTER (WHERE NOT has_failed AND m.id > f.first) AS held,
           count(*) FILTER (WHERE is_parked) AS parked,
           min(parked_at) FILTER (WHERE NOT has_failed AND (m.id > f.first) IS NOT TRUE) AS oldest_waiting,
           min(parked_at) FILTER (WHERE has_failed AND NOT is_parked) AS oldest_retrying,
           min(parked_at) FILTER (WHERE is_parked) AS oldest_parked,
           min(m.id) FILTER (WHERE has_failed AND NOT is_parked) AS first_retrying,
           min(m.id) FILTER (WHERE is_parked) AS first_parked
    FROM messages m LEFT JOIN failed_keys f USING (consumer, key) GROUP BY 1)
SELECT coalesce(json_agg(json_build_object(
    'consumer', consumer, 'waiting', waiting, 'retrying', retrying, 'held', held, 'parked', parked,
    'oldest_waiting_seconds', extract(epoch FROM now() - least(oldest_waiting, now())),
    'oldest_retrying_seconds', extract(epoch FROM now() - least(oldest_retrying, now())),
    'oldest_parked_seconds', extract(epoch FROM now() - least(oldest_parked, now())),
    'retrying_error', (SELECT left(concat_ws(': ', reason, error), 300) FROM inbox.parked WHERE id = first_retrying),
    'parked_error', (SELECT left(concat_ws(': ', reason, error), 300) FROM inbox.parked WHERE id = first_parked)
) ORDER BY consumer), '[]')::text, inbox.require_every_row('inbox.parked')
FROM totals
