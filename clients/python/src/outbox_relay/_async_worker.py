import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from typing import Any

from . import _inbox
from ._databases import async_database_of, listen_async
from ._drivers import Rows, query_async
from ._inbox import Message, log


class AsyncWorker:
    """Worker for asyncio.

    source is a SQLAlchemy async engine or async_sessionmaker, or a function whose result,
    awaited, is a new connection of asyncpg or psycopg.
    """

    def __init__(
        self,
        source: object,
        consumer: str,
        handler: Callable[[Any, Message], Awaitable[object]],
        *,
        lease: float = 30,
        poll: float = 1,
        listen: bool = True,
    ) -> None:
        self._lease = _inbox.lease_millis(consumer, lease, poll)
        self._db, self._consumer, self._handler = async_database_of(source), consumer, handler
        self._poll, self._listens = poll, listen
        self._stopping = False
        self._wake = asyncio.Event()

    async def run(self, *, signals: bool = True) -> None:
        """As Worker.run. Inside a server that handles signals itself, pass signals=False and call stop."""
        loop = asyncio.get_running_loop()
        try:
            with _inbox.on_signals(lambda: loop.call_soon_threadsafe(self.stop)) if signals else nullcontext():
                await self._step()
                async with asyncio.TaskGroup() as tasks:
                    listener = tasks.create_task(self._listen())
                    while not self._stopping:
                        await self._step_or_rest()
                    listener.cancel()
        finally:
            await self._db.close()

    async def drain(self) -> int:
        """Runs what is due now, as a test needs, and returns the number of attempts."""
        attempts = 0
        try:
            while not self._stopping and await self._step():
                attempts += 1
        finally:
            await self._db.close()
        return attempts

    def stop(self) -> None:
        """Lets the running handler finish, and starts no other. Call it in the worker's event loop."""
        self._stopping = True
        self._wake.set()

    async def _step_or_rest(self) -> None:
        self._wake.clear()
        try:
            if await self._step():
                return
            rest = self._poll
        except Exception as error:
            log.warning("waiting for the database: %r", error)
            await self._db.close()
            rest = _inbox.OUTAGE_PAUSE
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wake.wait(), rest)

    async def _step(self) -> bool:
        taken = await self._alone(_inbox.TAKE, [self._consumer, self._lease])
        if not taken:
            return False
        message = _inbox.read_message(taken[0])
        try:
            await self._attempt(message)
        except _inbox.LeaseLost:
            _inbox.note_lost(message)
        except Exception as error:
            _inbox.note_recorded(message, await self._alone(_inbox.FAIL, _inbox.note_failure(message, error)))
        return True

    async def _attempt(self, message: Message) -> None:
        async with self._db.transaction() as tx:
            finished = await query_async(tx, _inbox.FINISH, [message._receipt, str(self._lease)], in_transaction=True)
            with _inbox.claimed(finished):
                await self._handler(tx, message)
                _inbox.require_same_transaction(await query_async(tx, _inbox.ALLOW_COMMIT))

    async def _alone(self, sql: str, values: list[object]) -> Rows:
        async with self._db.transaction() as tx:
            await query_async(tx, _inbox.READ_COMMITTED, in_transaction=True)
            return await query_async(tx, sql, values)

    async def _listen(self) -> None:
        while self._listens:
            try:
                async with self._db.listener() as connection:
                    await listen_async(connection, lambda name: self._wake.set() if name == self._consumer else None)
            except Exception as error:
                log.warning("cannot listen, so only polling for now: %r", error)
            await asyncio.sleep(_inbox.LISTENER_PAUSE)
