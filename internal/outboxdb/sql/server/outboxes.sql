-- The columns of Installed. Every version has the marker: a table "lanes" with the column reopened_seq.
-- It needs no grant and takes no lock.
SELECT nspname, lanes.oid,
       coalesce((SELECT oid FROM pg_class WHERE relname = 'messages_seq_seq' AND relnamespace = n.oid AND relkind = 'S'), 0),
       coalesce((SELECT oid FROM pg_class WHERE relname = 'messages' AND relnamespace = n.oid), 0),
       coalesce((SELECT oid FROM pg_class WHERE relname = 'pauses' AND relnamespace = n.oid), 0)
FROM pg_class lanes JOIN pg_namespace n ON n.oid = relnamespace
WHERE relname = 'lanes' AND relkind = 'r' AND relpersistence <> 't'
  AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = lanes.oid AND attname = 'reopened_seq')
ORDER BY nspname
