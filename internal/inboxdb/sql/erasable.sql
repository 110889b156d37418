-- Up to $4 messages, in every consumer: those with the key $1, those with the message ids $2, and those
-- with the numbers $3 and other consumers' copies of them. A message that has left only a claim or a start has the number 0.
WITH RECURSIVE consumers (name) AS (
    (SELECT consumer FROM inbox.parked WHERE $1::bytea IS NOT NULL ORDER BY consumer, sha256(key) LIMIT 1)
    UNION ALL
    SELECT (SELECT consumer FROM inbox.parked WHERE consumer > name ORDER BY consumer, sha256(key) LIMIT 1) FROM consumers WHERE name IS NOT NULL
), numbers (id) AS (
    SELECT p.id FROM consumers, LATERAL (
        SELECT id FROM inbox.parked WHERE consumer = name AND sha256(key) BETWEEN sha256($1) AND sha256($1) ORDER BY sha256(key), id) p
    UNION
    SELECT id FROM inbox.parked WHERE message_id = ANY ($2::text[])
    UNION
    SELECT unnest($3::bigint[])
    UNION
    SELECT copy.id FROM inbox.parked p, LATERAL (
        SELECT id FROM inbox.parked WHERE message_id = p.message_id AND body IS NOT DISTINCT FROM p.body OFFSET 0) copy
    WHERE p.id = ANY ($3)
), stored AS (
    SELECT p.* FROM numbers n, LATERAL (
        SELECT id, consumer, message_id, reason, key, (claim_id = message_id) IS NOT TRUE AS aliased FROM inbox.parked WHERE id = n.id OFFSET 0) p
), unstored AS (
    SELECT consumer, message_id FROM inbox.claims WHERE message_id = ANY ($2)
    UNION
    SELECT consumer, message_id FROM inbox.starts WHERE message_id = ANY ($2)
    EXCEPT
    SELECT consumer, message_id FROM stored
)
SELECT m.id, m.consumer, coalesce(m.message_id, ''), m.reason, m.key, m.aliased,
       c.claimed_at <> inbox.erased_time() IS TRUE AND NOT m.aliased, c.claimed_at = inbox.erased_time() IS TRUE AND m.id = 0
FROM (SELECT * FROM stored UNION ALL SELECT 0, consumer, message_id, '', NULL, false FROM unstored) m
LEFT JOIN LATERAL (SELECT claimed_at FROM inbox.claims WHERE message_id = m.message_id AND consumer = m.consumer OFFSET 0) c ON true
ORDER BY 1, 2, 3 LIMIT $4::bigint
