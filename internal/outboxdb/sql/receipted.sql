-- The unmarked rows of a receipt. An id alone can come again, as a dedup_key does once its
-- row is deleted, and so can a seq after a failover. A replay is a new sending of the same row.
SELECT m.ctid, m.seq
FROM unnest($2::uuid[], $3::bigint[], $4::bigint[], $5::int[]) r (id, seq, created_us, replays), LATERAL (
    SELECT ctid, seq FROM outbox.messages
    WHERE destination = $1 AND id = r.id AND seq + 0 = r.seq AND replays = r.replays
      AND (extract(epoch FROM created_at) * 1000000 = r.created_us OR NOT isfinite(created_at))
      AND status || '' IN ('pending', 'retrying', 'held', 'dead')
    FOR UPDATE) m
