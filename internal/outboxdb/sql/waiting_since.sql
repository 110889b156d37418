-- A replayed row waits from its replay, which sets next_attempt_at.
greatest(created_at, deliver_at, CASE WHEN replays > 0 THEN next_attempt_at END)
