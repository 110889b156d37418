changed AS (
    UPDATE outbox.messages SET status = 'pending', replays = replays + 1, first_sent_at = coalesce(first_sent_at, sent_at),
           sent_at = NULL, attempts = 0, pushbacks = 0, next_attempt_at = now(),
    {{chosen}} AND (expires_at <= statement_timestamp()) IS NOT TRUE RETURNING lane, seq
), opened AS (SELECT * FROM changed), reopened AS ({{reopen}})
