-- Ends the SET of a repair: notes the action on the rows with the ids $2, if they still have a status
-- in $4. A deleted row's id can be used again, so the seq must be in $3 too. Nobody may have acted on
-- a row since: $5 counts the actions that each had, and $6 has the seqs of those that were dead.
-- No index can serve a column with || '', which makes the planner use the primary key.
action_ids = action_ids || {{this_action}}
WHERE id = ANY ($2::uuid[]) AND destination || '' = $1 AND status || '' = ANY ($4::text[]) AND {{this_action}} IS NOT NULL
  AND coalesce(cardinality(action_ids), 0) = ($5::int[])[array_position($3::bigint[], seq)]
  AND (status || '' = 'dead' OR array_position($6::bigint[], seq) IS NULL)
