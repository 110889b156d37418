-- Makes one row due for each of up to $2 missing routes, a different one each time.
UPDATE outbox.messages SET next_attempt_at = now()
WHERE status || '' = 'retrying' AND ctid = ANY (ARRAY(
    SELECT place FROM (
        SELECT DISTINCT ON (topic COLLATE "C", exchange COLLATE "C") ctid AS place FROM outbox.messages
        WHERE destination = $1 AND status = 'retrying' AND route_deadline > now() AND next_attempt_at > now()
        ORDER BY topic COLLATE "C", exchange COLLATE "C", random()) one
    ORDER BY random() LIMIT $2::int))
