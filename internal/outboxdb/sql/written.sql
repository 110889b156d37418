-- About when a row got its seq.
greatest(created_at, deliver_at)