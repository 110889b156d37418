"""Runs a statement on whatever object the caller holds.

Statements have %s for each parameter, and cast it. Only text, bytes, integers and
booleans pass either way, so no driver's adapters or codecs have a say.
"""

import itertools
import re
import sys
from collections.abc import Sequence
from typing import Any

from ._errors import TransactionError

Rows = Sequence[Sequence[Any]]


def is_a(value: object, module: str, *names: str) -> bool:
    """isinstance, without importing a library that the application does not use."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in names))


def query(db: Any, sql: str, values: Sequence[object] = (), *, in_transaction: bool = False) -> Rows:
    if is_a(db, "psycopg", "Cursor") or is_a(db, "psycopg2.extensions", "cursor"):
        db = db.connection
    elif is_a(db, "django.db.backends.utils", "CursorWrapper"):
        db = db.db
    elif is_a(db, "django.utils.connection", "ConnectionProxy"):
        db = sys.modules["django.db"].connections[db.alias]
    elif is_a(db, "sqlalchemy.orm", "Session", "scoped_session"):
        db = _flushed_connection(db)

    if is_a(db, "sqlalchemy.engine", "Connection"):
        _require(not in_transaction or _is_open(db.connection.dbapi_connection), "engine.begin() without AUTOCOMMIT")
        statement = sys.modules["sqlalchemy"].text(_numbered(sql, ":p"))
        result = db.execute(statement, {f"p{n}": value for n, value in enumerate(values, 1)})
        return list(result) if result.returns_rows else []
    if is_a(db, "django.db.backends.base.base", "BaseDatabaseWrapper"):
        _require(not in_transaction or not db.get_autocommit(), f"transaction.atomic(using={db.alias!r})")
        cursor = db.cursor()
    elif is_a(db, "psycopg", "Connection"):
        _require(not in_transaction or _is_open(db), "connection.transaction()")
        psycopg = sys.modules["psycopg"]
        cursor = psycopg.Cursor(db, row_factory=psycopg.rows.tuple_row)
    elif is_a(db, "psycopg2.extensions", "connection"):
        _require(not in_transaction or _is_open(db), "a connection without autocommit")
        cursor = sys.modules["psycopg2.extensions"].cursor(db)
    else:
        raise _unknown(
            db, "psycopg, psycopg2, Django or SQLAlchemy", "For an async one, await the function's _async form."
        )
    with cursor:
        cursor.execute(sql, values or None)
        return list(cursor.fetchall()) if cursor.description else []


async def query_async(db: Any, sql: str, values: Sequence[object] = (), *, in_transaction: bool = False) -> Rows:
    rows: Rows
    if is_a(db, "psycopg", "AsyncCursor"):
        db = db.connection
    elif is_a(db, "sqlalchemy.ext.asyncio", "async_scoped_session"):
        db = db()

    if is_a(db, "sqlalchemy.ext.asyncio", "AsyncSession", "AsyncConnection"):
        rows = await db.run_sync(query, sql, values, in_transaction=in_transaction)
    elif is_a(db, "asyncpg", "Connection"):
        _require(not in_transaction or db.is_in_transaction(), "connection.transaction()")
        rows = await db.fetch(_numbered(sql, "$"), *values)
    elif is_a(db, "psycopg", "AsyncConnection"):
        _require(not in_transaction or _is_open(db), "connection.transaction()")
        psycopg = sys.modules["psycopg"]
        async with psycopg.AsyncCursor(db, row_factory=psycopg.rows.tuple_row) as cursor:
            await cursor.execute(sql, values or None)
            rows = await cursor.fetchall() if cursor.description else []
    else:
        raise _unknown(db, "asyncpg, or async psycopg or SQLAlchemy", "For another, call the function without _async.")
    return rows


def _flushed_connection(session: Any) -> Any:
    """Flushes as a query would, since a key has its order from the locks that come before its message."""
    if is_a(session, "sqlalchemy.orm", "scoped_session"):
        session = session()
    if session.autoflush and not session._flushing:
        session.flush()
    return session.connection()


def _is_open(connection: Any) -> bool:
    """Whether a DB-API connection has a transaction, or opens one with its next statement."""
    return not connection.autocommit or hasattr(connection, "info") and connection.info.transaction_status != 0


def _require(is_open: bool, remedy: str) -> None:
    if not is_open:
        raise TransactionError(f"no transaction is open on this connection, so this would commit alone; use {remedy}")


def _unknown(db: object, libraries: str, hint: str) -> TypeError:
    name = f"{type(db).__module__}.{type(db).__qualname__}"
    return TypeError(
        f"expected the connection or session of {libraries} that holds your transaction, "
        f"and not a pool or an engine, but got {name}. {hint}"
    )


def _numbered(sql: str, prefix: str) -> str:
    numbers = itertools.count(1)
    return re.sub("%s", lambda _: f"{prefix}{next(numbers)}", sql)
