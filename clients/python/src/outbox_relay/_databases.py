"""How a worker gets its transactions and its notifications from each library."""

import asyncio
import re
import select
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, closing, contextmanager
from typing import Any, Protocol

from ._drivers import is_a, query, query_async
from ._enqueue import handling
from ._errors import TransactionError
from ._inbox import CHANNEL


class Database(ABC):
    @abstractmethod
    def transaction(self) -> AbstractContextManager[Any]:
        """Gives what the handler works through. It commits, or after an exception rolls back."""

    @abstractmethod
    def listener(self) -> AbstractContextManager[Any]:
        """Gives a driver's connection of its own, and closes it."""

    @abstractmethod
    def close(self) -> None:
        """The next transaction connects anew."""

    def is_nested(self) -> bool:
        """Whether the open transaction is part of the caller's, as in a Django TestCase."""
        return False


class AsyncDatabase(Protocol):
    def transaction(self) -> AbstractAsyncContextManager[Any]: ...
    def listener(self) -> AbstractAsyncContextManager[Any]: ...
    async def close(self) -> None: ...


def database_of(source: Any) -> Database:
    if isinstance(source, Database):
        return source
    if is_a(source, "sqlalchemy.engine", "Engine"):
        from sqlalchemy.orm import sessionmaker

        source = sessionmaker(source)
    if is_a(source, "sqlalchemy.orm", "sessionmaker") and is_a(source.kw.get("bind"), "sqlalchemy.engine", "Engine"):
        return _Sessions(source)
    if callable(source) and not type(source).__module__.startswith("sqlalchemy"):
        return _Connection(source)
    raise TypeError("expected a SQLAlchemy engine, a sessionmaker bound to one, or a function that connects")


def async_database_of(source: Any) -> AsyncDatabase:
    module = "sqlalchemy.ext.asyncio"
    if is_a(source, module, "AsyncEngine"):
        from sqlalchemy.ext.asyncio import async_sessionmaker

        source = async_sessionmaker(source)
    if is_a(source, module, "async_sessionmaker") and is_a(source.kw.get("bind"), module, "AsyncEngine"):
        return _AsyncSessions(source)
    if callable(source) and not type(source).__module__.startswith("sqlalchemy"):
        return _AsyncConnection(source)
    raise TypeError("expected a SQLAlchemy async engine, a sessionmaker bound to one, or a function that connects")


# With this, a handler's session.commit() only flushes, so it cannot split the effect from the claim.
_JOIN = "rollback_only"


# The execution option of a connection that may write while a handler runs.
_MAY_WRITE = "outbox_relay_writes"
WRITE = re.compile(r"\s*(INSERT|UPDATE|DELETE|MERGE)\b", re.IGNORECASE)


def _guard(engine: Any) -> None:
    from sqlalchemy import event

    if not event.contains(engine, "before_cursor_execute", _refuse_outside_writes):
        event.listen(engine, "before_cursor_execute", _refuse_outside_writes)


def _refuse_outside_writes(connection: Any, _: object, statement: str, *__: object) -> None:
    current = handling.get()
    if (
        current
        and current.transaction_id
        and WRITE.match(statement)
        and not connection.get_execution_options().get(_MAY_WRITE)
    ):
        raise TransactionError(
            "the handler writes through another session, outside its transaction, so a retry would write again; "
            f"use the one that it was given or, if that is meant, engine.execution_options({_MAY_WRITE}=True)"
        )


class _Sessions(Database):
    def __init__(self, sessions: Any) -> None:
        _guard(sessions.kw["bind"])
        self.sessions, self.engine = sessions, sessions.kw["bind"].execution_options(**{_MAY_WRITE: True})

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        with self.engine.begin() as connection, self.sessions(bind=connection, join_transaction_mode=_JOIN) as session:
            yield session
            session.commit()

    @contextmanager
    def listener(self) -> Iterator[Any]:
        with closing(self.engine.raw_connection()) as pooled:
            connection = pooled.driver_connection
            pooled.detach()
            yield connection

    def close(self) -> None:
        """The engine drops a broken connection by itself."""


class _AsyncSessions:
    def __init__(self, sessions: Any) -> None:
        _guard(sessions.kw["bind"].sync_engine)
        self.sessions, self.engine = sessions, sessions.kw["bind"].execution_options(**{_MAY_WRITE: True})

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Any]:
        async with self.engine.begin() as connection, self.sessions(bind=connection, join_transaction_mode=_JOIN) as tx:
            yield tx
            await tx.commit()

    @asynccontextmanager
    async def listener(self) -> AsyncIterator[Any]:
        async with self.engine.connect() as connection:
            try:
                yield (await connection.get_raw_connection()).driver_connection
            finally:
                await connection.invalidate()

    async def close(self) -> None:
        """The engine drops a broken connection by itself."""


class _Connection(Database):
    def __init__(self, connect: Callable[[], Any]) -> None:
        self.connect = connect
        self.connection: Any = None

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        if self.connection is None or self.connection.closed:
            connection = self.connect()
            if not is_a(connection, "psycopg", "Connection") and not is_a(
                connection, "psycopg2.extensions", "connection"
            ):
                raise TypeError(f"expected a connection of psycopg or psycopg2, but got a {type(connection).__name__}")
            self.connection = connection
        # Inside a transaction that a SET or the like has opened, the next would be a mere savepoint.
        self.connection.commit()
        if is_a(self.connection, "psycopg", "Connection"):
            with self.connection.transaction():
                yield self.connection
            return
        with self.connection:
            yield self.connection

    def listener(self) -> AbstractContextManager[Any]:
        return closing(self.connect())

    def close(self) -> None:
        if self.connection is not None:
            self.connection.close()


class _AsyncConnection:
    def __init__(self, connect: Callable[[], Any]) -> None:
        self.connect = connect
        self.connection: Any = None

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Any]:
        if self.connection is None or _is_closed(self.connection):
            self.connection = await self.connect()
        if is_a(self.connection, "psycopg", "AsyncConnection"):
            await self.connection.commit()  # as in _Connection
        async with self.connection.transaction():
            yield self.connection

    @asynccontextmanager
    async def listener(self) -> AsyncIterator[Any]:
        connection = await self.connect()
        try:
            yield connection
        finally:
            await _close(connection)

    async def close(self) -> None:
        if self.connection is not None:
            await _close(self.connection)


def _is_closed(connection: Any) -> bool:
    return bool(connection.is_closed() if is_a(connection, "asyncpg", "Connection") else connection.closed)


async def _close(connection: Any) -> None:
    if is_a(connection, "asyncpg", "Connection"):
        connection.terminate()  # close() waits for the server
    else:
        await connection.close()


def notifications(connection: Any, tick: float) -> Iterator[list[str]]:
    """Listens, and gives the consumers that have new messages: at once, or none after each tick."""
    connection.commit()
    connection.autocommit = True
    query(connection, f"LISTEN {CHANNEL}")
    while True:
        if is_a(connection, "psycopg", "Connection"):
            yield [note.payload for note in connection.notifies(timeout=tick, stop_after=1)]
        else:
            select.select([connection], [], [], tick)
            connection.poll()
            yield [note.payload for note in connection.notifies]
            connection.notifies.clear()


async def listen_async(connection: Any, notified: Callable[[str], None]) -> None:
    """Calls notified with each consumer that has new messages, until the connection ends."""
    if is_a(connection, "asyncpg", "Connection"):
        ended = asyncio.Event()
        connection.add_termination_listener(lambda _: ended.set())
        await connection.add_listener(CHANNEL, lambda *note: notified(note[-1]))
        await ended.wait()
    else:
        await connection.commit()
        await connection.set_autocommit(True)
        await query_async(connection, f"LISTEN {CHANNEL}")
        async for note in connection.notifies():
            notified(note.payload)
