-- What the inbox knows of the message with id $1, and how far back it knows.
-- Times are kept within the years that JSON can write.
SELECT step, least(greatest(at, '0001-01-02 00:00Z'), '9999-12-31 00:00Z'), consumer, reason, error
FROM (
    (SELECT CASE claimed_at WHEN inbox.erased_time() THEN 'erased' ELSE 'processed' END AS step,
            claimed_at AS at, consumer, '' AS reason, '' AS error
     FROM inbox.claims WHERE message_id = $1 ORDER BY consumer LIMIT 1000)
    UNION ALL
    (SELECT 'parked', parked_at, consumer, reason, coalesce(error, '')
     FROM inbox.parked WHERE message_id BETWEEN $1 AND $1 ORDER BY message_id, consumer LIMIT 1000)
    UNION ALL
    SELECT 'expired', expired_through, '', '', '' FROM inbox.settings WHERE expired_through > '-infinity'
) records
ORDER BY 2, step DESC, consumer
