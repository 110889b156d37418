-- The columns of Erasable.
id, destination, status,
CASE WHEN status = 'sent' OR first_sent_at IS NOT NULL THEN 'sent'
     WHEN status = 'unconfirmed' OR attempts > 0 OR last_error IS NOT NULL THEN 'tried' ELSE 'unsent' END,
seq, lane, erased_at IS NOT NULL, array_remove(action_ids, NULL)
