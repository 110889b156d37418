-- The schema names its own version, and the oldest binary that is safe on it.
-- A binary goes by the number of the last file that it carries.
--
-- Both numbers are column defaults, because those live in the catalog: every
-- role can read them, and they outlast a schema-only dump or a TRUNCATE. Each
-- later file sets the first. It raises the second only if older binaries would
-- lose or reorder messages.
ALTER TABLE outbox.schema_migrations
    ALTER version SET DEFAULT 2,
    ADD oldest_binary integer DEFAULT 1;

CREATE FUNCTION outbox.skip_known_version() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN NOT EXISTS (SELECT FROM outbox.schema_migrations WHERE version = NEW.version) THEN NEW END;
END
$$;

-- A dump of the data, or a subscription, brings versions that a migrated database has.
CREATE TRIGGER skip_known BEFORE INSERT ON outbox.schema_migrations
    FOR EACH ROW EXECUTE FUNCTION outbox.skip_known_version();
ALTER TABLE outbox.schema_migrations ENABLE ALWAYS TRIGGER skip_known;

-- Binaries of version 1 look only at the rows.
INSERT INTO outbox.schema_migrations DEFAULT VALUES;
