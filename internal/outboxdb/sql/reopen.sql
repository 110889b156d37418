-- Lowers every relay's floor to the rows in "opened", which have become pending. It needs their lanes locked.
UPDATE outbox.lanes l SET generation = generation + 1, reopened_seq = (SELECT min(seq) FROM opened WHERE lane = l.lane)
WHERE destination = $1 AND lane = ANY (ARRAY(SELECT lane FROM opened))
