-- A retrying row goes on holding its key until it is sent.
changed AS (
    UPDATE outbox.messages SET status = 'retrying', attempts = 0, pushbacks = 0, next_attempt_at = now(),
    {{chosen}} AND (expires_at <= statement_timestamp()) IS NOT TRUE RETURNING seq)
