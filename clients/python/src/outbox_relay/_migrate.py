from collections.abc import Collection
from importlib.resources import files

from ._drivers import query
from ._schema import DEFAULT, bind, check, literal, lock_space

# As in `relay migrate`: one migrator at a time, and writers do not queue for long behind one that waits.
_LOCK = "SELECT pg_advisory_xact_lock(CAST(%s AS integer), 0), current_setting('lock_timeout')"
_SET = "SELECT set_config(CAST(%s AS text), CAST(%s AS text), true)"
# A file goes as a value, so no driver takes its % or :: for a placeholder, or refuses its many statements.
_RUN = "DO $$ BEGIN EXECUTE current_setting('outbox_relay.migration'); END $$"
# The version, which from 2 on is a column's default and outlasts a TRUNCATE. Then whether the schema has an
# outbox's marker, and whether its functions have the lock number of another name.
_STATE = """
    SELECT (SELECT coalesce(max(coalesce(substring(pg_get_expr(adbin, adrelid) FROM '^[0-9]+$'), '1')), '0')
            FROM pg_attribute LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
            WHERE attrelid = to_regclass(home || '.schema_migrations') AND attname = 'version'),
           EXISTS (SELECT FROM pg_attribute
                   WHERE attrelid = to_regclass(home || '.lanes') AND attname = 'reopened_seq'),
           EXISTS (SELECT FROM pg_proc WHERE proname = 'enqueue' AND pronamespace = to_regnamespace(home)
                   AND strpos(prosrc, 'outbox: lock_key') > 0 AND strpos(prosrc, CAST(%s AS text)) = 0)
    FROM quote_ident(CAST(%s AS text)) home"""
_DATABASE = "replace(replace(current_database(), '%', '%25'), '/', '%2F')"


def migrate(tx: object, schema: str, *, id_namespace: str | None = None) -> None:
    """Creates or upgrades a schema in the caller's transaction, as from Alembic's op.get_bind().

    Any name but "inbox" is an outbox's. A new one takes id_namespace, which by default is none for
    "outbox", and database/schema for any other. An existing one keeps its own.

    Its locks last until that commits. It fails if it cannot get one within a second; then run it again.
    """
    while apply_next(tx, schema, id_namespace):
        pass


def apply_next(tx: object, schema: str, id_namespace: str | None = None) -> bool:
    is_inbox = schema == "inbox"
    if is_inbox and id_namespace is not None:
        raise ValueError("only an outbox has an id_namespace")
    lock = lock_space(DEFAULT if is_inbox else check(schema))
    lock_timeout = query(tx, _LOCK, [lock], in_transaction=True)[0][1]
    version, marked, astray = query(tx, _STATE, [str(lock), schema])[0]
    if marked and astray:
        raise RuntimeError(
            f"the schema {schema!r} was copied or renamed, and its functions still act on the original; "
            "run `relay migrate --rebind`"
        )
    number = int(version) + 1 if is_inbox or marked else 1
    for file in files(__package__).joinpath("sql", "inbox" if is_inbox else DEFAULT).iterdir():
        if file.name.startswith(f"{number:04}_"):
            sql = file.read_text(encoding="utf-8")
            if not is_inbox:
                sql = _first(schema, sql, id_namespace) if number == 1 else bind(schema, sql)
            query(tx, _SET, ["outbox_relay.migration", sql])
            query(tx, _SET, ["lock_timeout", "1s"])
            query(tx, _RUN)
            query(tx, _SET, ["lock_timeout", lock_timeout])
            return True
    return False


def _first(schema: str, sql: str, id_namespace: str | None) -> str:
    """An outbox's first file, between the check for other people's tables and its namespace."""
    sql = bind(schema, _script("make_room.sql") + sql)
    if id_namespace is not None:
        namespace = literal(id_namespace.strip())
    elif schema != DEFAULT:
        namespace = f"{_DATABASE} || " + literal("/" + schema.replace("%", "%25").replace("/", "%2F"))
    else:
        return sql
    before, _, after = _script("namespace.sql").partition(":namespace")
    return sql + before + namespace + bind(schema, after)


def _script(name: str) -> str:
    return files(__package__).joinpath("sql", name).read_text(encoding="utf-8")


def include_name(name: str | None, type_: str, parent_names: object, *, schemas: Collection[str] = ()) -> bool:
    """For Alembic's context.configure, whose include_schemas would otherwise have it drop these tables.

    Name outboxes in other schemas with functools.partial(include_name, schemas=[...]).
    """
    return type_ != "schema" or name not in (DEFAULT, "inbox", *schemas)
