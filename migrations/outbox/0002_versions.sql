-- The schema names its own version, and the oldest binary that is safe on it.
-- A binary goes by the number of the last file that it carries.
--
-- Both numbers are column defaults, because those live in the catalog: every
-- role can read them, and they outlast a schema-only dump or a TRUNCATE. Each
-- later file sets the first. It raises the second only if older binaries would
-- lose or reorder messages.
--
-- Without a key, the table takes the rows of a dump or a subscription beside its own.
ALTER TABLE outbox.schema_migrations
    DROP CONSTRAINT schema_migrations_pkey,
    REPLICA IDENTITY FULL,
    ALTER version SET DEFAULT 2,
    ADD oldest_binary integer DEFAULT 1;

-- Binaries of version 1 look only at the rows.
INSERT INTO outbox.schema_migrations DEFAULT VALUES;
