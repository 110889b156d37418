-- The table named $1. The name counts first as it is spelled, which is how Debezium's settings
-- have it, and then as SQL would read it. The subquery keeps the planner from trying that
-- second reading, which can fail, ahead of the first.
SELECT n.nspname, c.relname, c.relkind IN ('r', 'p'), (
    WITH RECURSIVE typed AS (
        SELECT attnum, attname, atttypid AS type FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, attname, typbasetype FROM typed JOIN pg_type t ON t.oid = type WHERE typtype = 'd')
    SELECT json_agg(json_build_object('Name', attname, 'Type', CASE typtype WHEN 'e' THEN 'enum' ELSE typname END) ORDER BY attnum)
    FROM typed JOIN pg_type t ON t.oid = type WHERE typtype <> 'd')
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = coalesce((
    SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname || '.' || c.relname = $1::text OR c.relname::text = $1::text AND pg_table_is_visible(c.oid)
    ORDER BY c.oid LIMIT 1), (SELECT to_regclass($1::text)::oid))
