-- The action $2 in the destination $1 that has the ticket $4 or has seen $5. It cannot be much older than
-- the preview at $3. Past the latest rows a repeat is still refused, since its messages have changed.
SELECT id FROM (SELECT * FROM outbox.actions ORDER BY id DESC LIMIT 10000) latest
WHERE CASE WHEN destination = $1::text AND action = $2::text AND at >= $3::timestamptz - interval '2 minutes'
           THEN selection ->> 'ticket' = $4::text OR selection ->> 'seen' = $5::text END
ORDER BY id DESC LIMIT 1
