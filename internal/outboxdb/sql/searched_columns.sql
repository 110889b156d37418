id, destination, seq, status, topic, key, size, attempts, replays, last_error, created_at, sent_at, closed_at, deliver_at, expires_at, erased_at, lane, action_ids
