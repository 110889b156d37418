import inspect
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import _inbox
from ._databases import database_of, notifications
from ._drivers import Rows, query
from ._errors import TransactionError
from ._inbox import Message, log

_LISTENER_TICK = 0.5


class Worker:
    """Runs a consumer's messages one at a time, each in a transaction that also marks it done.

    source is a SQLAlchemy engine or sessionmaker, or a function that returns a new connection
    of psycopg or psycopg2. handler(tx, message) gets a Session or that connection. It fails
    by raising, and must not commit or roll back. Run more workers for more throughput.

    lease is how many seconds a dead worker keeps a message from the others, and the longest
    that a handler may leave its transaction idle. An idle worker looks every poll seconds, and
    with listen it keeps a second connection, on which `relay receive` wakes it.
    """

    def __init__(
        self,
        source: object,
        consumer: str,
        handler: Callable[[Any, Message], object],
        *,
        lease: float = 30,
        poll: float = 1,
        listen: bool = True,
    ) -> None:
        if inspect.iscoroutinefunction(handler):
            raise TypeError("the handler is async, so it needs an AsyncWorker")
        self._lease = _inbox.lease_millis(consumer, lease, poll)
        self._db, self._consumer, self._handler = database_of(source), consumer, handler
        self._poll, self._listens = poll, listen
        self._stopping = False
        # Unlike an Event, this may be used in a signal handler.
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(self) -> None:
        """Works until stop, or in the main thread until SIGTERM or SIGINT.

        It raises if its first look fails, as with a wrong address. After that it waits out any outage.
        """
        try:
            with _inbox.on_signals(self.stop):
                self._step()
                if self._listens:
                    threading.Thread(target=self._listen, name="outbox_relay listener", daemon=True).start()
                while not self._stopping:
                    self._step_or_rest()
        finally:
            self.stop()
            self._db.close()

    def drain(self) -> int:
        """Runs what is due now, as a test needs, and returns the number of attempts."""
        attempts = 0
        try:
            while not self._stopping and self._step():
                attempts += 1
        finally:
            self._db.close()
        return attempts

    def stop(self) -> None:
        """Lets the running handler finish, and starts no other. Any thread may call it."""
        self._stopping = True
        self._wake.put(None)

    def _step_or_rest(self) -> None:
        try:
            if self._step():
                return
            rest = self._poll
        except Exception as error:
            log.warning("waiting for the database: %r", error)
            self._db.close()
            rest = _inbox.OUTAGE_PAUSE
        with suppress(queue.Empty):
            self._wake.get(timeout=rest)

    def _step(self) -> bool:
        taken = self._alone(_inbox.TAKE, [self._consumer, self._lease])
        if not taken:
            return False
        message = _inbox.read_message(taken[0])
        try:
            self._attempt(message)
        except _inbox.LeaseLost:
            _inbox.note_lost(message)
        except Exception as error:
            _inbox.note_recorded(message, self._alone(_inbox.FAIL, _inbox.note_failure(message, error)))
        return True

    def _attempt(self, message: Message) -> None:
        with self._db.transaction() as tx:
            finished = query(tx, _inbox.FINISH, [message._receipt, str(self._lease)], in_transaction=True)
            with _inbox.claimed(finished):
                result = self._handler(tx, message)
                if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
                    raise TransactionError("the handler returned work that it has not done, such as a coroutine")
                _inbox.require_same_transaction(query(tx, _inbox.ALLOW_COMMIT))

    def _alone(self, sql: str, values: list[object]) -> Rows:
        with self._db.transaction() as tx:
            if not self._db.is_nested():
                query(tx, _inbox.READ_COMMITTED, in_transaction=True)
            return query(tx, sql, values)

    def _listen(self) -> None:
        while not self._stopping:
            try:
                with self._db.listener() as connection:
                    for consumers in notifications(connection, _LISTENER_TICK):
                        if self._stopping:
                            return
                        if self._consumer in consumers and self._wake.empty():
                            self._wake.put(None)
            except Exception as error:
                log.warning("cannot listen, so only polling for now: %r", error)
                time.sleep(_inbox.LISTENER_PAUSE)
