-- A page of the groups of those {rows} that {match}, the largest first, each with its first message.
-- Equal errors are counted together first, so that {label} runs once for each.
WITH errors AS (
    SELECT coalesce(last_error, '') COLLATE "C" AS last_error, count(*) AS n, min(seq) AS first, min(created_at) AS oldest, max(created_at) AS newest
    {rows} AND {match} GROUP BY 1
), groups AS (
    SELECT {label} AS label, sum(n)::bigint AS n, count(*) AS errors, min(first) AS first, min(oldest) AS oldest, max(newest) AS newest
    FROM errors GROUP BY 1
), page AS (
    SELECT * FROM groups ORDER BY n DESC, first OFFSET @skip LIMIT @limit
), examples AS MATERIALIZED (
    -- Without the + 0, the index would be read once for each seq.
    SELECT {columns} {rows} AND seq + 0 = ANY (ARRAY(SELECT first FROM page))
)
SELECT label, n, errors, oldest, newest, (SELECT count(*) FROM groups), (SELECT sum(n)::bigint FROM groups), examples.*
FROM page JOIN examples ON seq = first ORDER BY n DESC, first
