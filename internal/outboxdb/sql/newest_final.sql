-- The newest $2 final rows give the rates, over a minute or as far back as they reach.
WITH newest AS MATERIALIZED (
    SELECT status, created_at, coalesce(sent_at, closed_at, created_at) AS at FROM outbox.messages
    WHERE destination = $1 AND {{is_final}} ORDER BY at DESC LIMIT $2::int
), reach AS MATERIALIZED (
    SELECT greatest(now() - interval '1 minute', CASE WHEN count(*) = $2::int THEN least(min(at), now()) END) AS start FROM newest
)
SELECT count(*), count(*) FILTER (WHERE status = 'sent'), max(at) FILTER (WHERE status = 'sent'), coalesce(now() - min(start), '0'),
       count(*) FILTER (WHERE status = 'sent' AND at >= start), count(*) FILTER (WHERE created_at >= start)
FROM newest, reach
