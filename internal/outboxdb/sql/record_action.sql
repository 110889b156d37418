-- Puts an action on record, unless it is a repeat.
INSERT INTO outbox.actions (destination, action, actor, reason, selection)
SELECT $1::text, $2::text, $6::text, nullif($7::text, ''), $8::jsonb
WHERE CASE WHEN $5::text = '' THEN true ELSE NOT EXISTS ({{same_action}}) END
RETURNING set_config('relay.action', id::text, true)
