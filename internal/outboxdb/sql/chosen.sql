-- Ends the SET of a repair: notes the action $5 on the rows with the ids $2, if they still
-- have a status in $4. A deleted row's id can be used again, so the seq must be in $3 too.
-- No index can serve a column with || '', which makes the planner use the primary key.
action_ids = action_ids || $5::bigint
WHERE id = ANY ($2::uuid[]) AND destination || '' = $1 AND seq = ANY ($3::bigint[]) AND status || '' = ANY ($4::text[])
