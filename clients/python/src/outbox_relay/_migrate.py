from importlib.resources import files
from typing import Literal

from ._drivers import query

Schema = Literal["outbox", "inbox"]

# As in `relay migrate`: one migrator at a time, and writers do not queue for long behind one that waits.
_LOCK = "SELECT pg_advisory_xact_lock(1869968482, 0), current_setting('lock_timeout')"
_SET = "SELECT set_config(CAST(%s AS text), CAST(%s AS text), true)"
# A file goes as a value, so no driver takes its % or :: for a placeholder, or refuses its many statements.
_RUN = "DO $$ BEGIN EXECUTE current_setting('outbox_relay.migration'); END $$"
# From version 2 on it is a column's default, which outlasts a TRUNCATE.
_VERSION = """
    SELECT coalesce(max(coalesce(CAST(pg_get_expr(adbin, adrelid) AS integer), 1)), 0)
    FROM pg_attribute LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
    WHERE attrelid = to_regclass(CAST(%s AS text)) AND attname = 'version'"""


def migrate(tx: object, schema: Schema) -> None:
    """Creates or upgrades a schema in the caller's transaction, as from Alembic's op.get_bind().

    Its locks last until that commits. It fails if it cannot get one within a second; then run it again.
    """
    while apply_next(tx, schema):
        pass


def apply_next(tx: object, schema: Schema) -> bool:
    if schema not in ("outbox", "inbox"):
        raise ValueError("schema must be 'outbox' or 'inbox'")
    lock_timeout = query(tx, _LOCK, in_transaction=True)[0][1]
    version = query(tx, _VERSION, [f"{schema}.schema_migrations"])[0][0]
    for file in files(__package__).joinpath("sql", schema).iterdir():
        if file.name.startswith(f"{version + 1:04}_"):
            query(tx, _SET, ["outbox_relay.migration", file.read_text(encoding="utf-8")])
            query(tx, _SET, ["lock_timeout", "1s"])
            query(tx, _RUN)
            query(tx, _SET, ["lock_timeout", lock_timeout])
            return True
    return False


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """For Alembic's context.configure, whose include_schemas would otherwise have it drop these tables."""
    return type_ != "schema" or name not in ("outbox", "inbox")
