-- What decides which rows of the table $1 Debezium sends: the tables that inherit from it, whether it is
-- unlogged, and the publications that have it, one of its partitions or one of its parents.
SELECT ARRAY(SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = c.oid AND c.relkind = 'r' ORDER BY 1),
       relpersistence = 'u',
       (SELECT json_agg(DISTINCT jsonb_build_object('Name', pubname, 'Inserts', pubinsert, 'Filtered', rowfilter IS NOT NULL, 'Columns', attnames))
        FROM pg_publication_tables JOIN pg_publication USING (pubname)
        JOIN pg_namespace n ON nspname = schemaname JOIN pg_class p ON p.relnamespace = n.oid AND p.relname = tablename
        WHERE p.oid = c.oid OR p.oid IN (SELECT relid FROM pg_partition_tree(c.oid) UNION SELECT relid FROM pg_partition_ancestors(c.oid)))
FROM pg_class c WHERE c.oid = $1::text::regclass
