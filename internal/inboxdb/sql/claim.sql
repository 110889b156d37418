-- $1 consumer, $2 message id, $3 digest of the body, $4 the message's time, $5 key, $6 milliseconds.
-- The timeout keeps a frozen consumer from holding a claim that another process waits for.
SELECT CASE WHEN NOT inbox.claim($1::text, $2::text, nullif($3::text, ''), $4::timestamptz) THEN 'duplicate'
            WHEN inbox.is_blocked($1::text, nullif($5::bytea, '')) THEN 'waiting'
            WHEN set_config('idle_in_transaction_session_timeout', $6::text, true) IS NOT NULL THEN 'new' END
