-- Groups the rows in "subject" by what has become of them. $3 is the action that asks, if any,
-- and another is named if it was the last to change them, at $4 or later.
SELECT f.status, f.changed, f.replayed, sum(f.n)::bigint, min(f.example), coalesce(min(f.error), ''),
       a.at, coalesce(a.action, ''), coalesce(a.actor, ''), coalesce(a.role, ''), coalesce(a.reason, '')
FROM (
    SELECT status, coalesce($3::bigint = ANY (action_ids), false) AS changed, replays > 0 AS replayed,
           action_ids[cardinality(action_ids)] AS last, count(*) AS n,
           min(id::text COLLATE "C") AS example, min(left(last_error, 300) COLLATE "C") AS error
    FROM subject GROUP BY 1, 2, 3, 4) f
LEFT JOIN outbox.actions a ON a.id = f.last AND a.id <> $3::bigint AND a.at >= $4::timestamptz
GROUP BY 1, 2, 3, a.id ORDER BY 4 DESC, 1, a.id
