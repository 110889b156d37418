"""What the two workers share: the statements, the message and the log."""

import base64
import json
import logging
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from ._drivers import Rows
from ._enqueue import Handling, handling
from ._errors import PermanentError

log = logging.getLogger("outbox_relay")

TAKE = """
    SELECT receipt, message_id, topic, key, type, content_type, CAST(headers AS text), body, attempts, idempotency_key
    FROM inbox.take(CAST(%s AS text), 1, CAST(%s AS integer) * interval '1 ms')"""
# The timeout frees the message from a worker that hangs or is frozen inside its transaction.
FINISH = """
    SELECT inbox.finish(CAST(%s AS text)), CAST(pg_current_xact_id() AS text),
           set_config('idle_in_transaction_session_timeout', CAST(%s AS text), true),
           CAST(inbox.forbid_commit() AS text)"""
ALLOW_COMMIT = "SELECT inbox.allow_commit()"
FAIL = "SELECT inbox.fail(CAST(%s AS text), CAST(%s AS text), CAST(%s AS boolean))"
# Under a stricter default, takes that run at once would fail each other.
READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
CHANNEL = "inbox"

OUTAGE_PAUSE, LISTENER_PAUSE = 1.0, 5.0


@dataclass(frozen=True)
class Message:
    """One attempt at a message."""

    id: str
    topic: str | None
    key: bytes | None
    type: str | None
    content_type: str | None
    headers: Mapping[str, str | bytes]
    body: bytes | None
    """None is a tombstone."""
    attempts: int
    """1 on the first."""
    idempotency_key: str
    """The same on every attempt. Pass it to outside APIs, whose effects no rollback can undo."""
    _receipt: str = field(default="", repr=False)

    def json(self) -> Any:
        """The body, parsed. If it is not JSON, the message is parked at once."""
        try:
            return json.loads(self.body or b"")
        except ValueError as error:
            raise PermanentError(f"the body is not JSON: {error}") from error


class LeaseLost(Exception):
    """Rolls back the transaction of a worker that came too late."""


def lease_millis(consumer: str, lease: float, poll: float) -> int:
    if not 0 < len(consumer.encode()) <= 255:
        raise ValueError("consumer must have 1 to 255 bytes")
    if not (0.001 <= lease <= 86400 and 0 < poll <= 3600):
        raise ValueError("lease must be from 0.001 to 86400 seconds, and poll more than 0 and at most 3600")
    return round(lease * 1000)


def read_message(row: Sequence[Any]) -> Message:
    receipt, message_id, topic, key, kind, content_type, headers, body, attempts, idempotency_key = row
    stored = json.loads(headers)
    decoded = {name: _header(value) for name, value in stored.items()} if isinstance(stored, dict) else {}
    key, body = (None if value is None else bytes(value) for value in (key, body))
    return Message(message_id, topic, key, kind, content_type, decoded, body, attempts, idempotency_key, receipt)


def _header(value: object) -> str | bytes:
    match value:
        case str():
            return value
        case {"base64": str(encoded)}:
            with suppress(ValueError):
                return base64.b64decode(encoded)
    return json.dumps(value)


@contextmanager
def claimed(finished: Rows) -> Iterator[None]:
    """Goes around the handler. It takes the result of FINISH."""
    won, transaction_id, *_ = finished[0]
    if not won:
        raise LeaseLost
    current = Handling(transaction_id)
    token = handling.set(current)
    try:
        yield
    finally:
        current.transaction_id = None
        handling.reset(token)


def require_same_transaction(allowed: Rows) -> None:
    """Takes the result of ALLOW_COMMIT. What the handler wrote afterwards may have committed, so no retry follows."""
    if not allowed[0][0]:
        raise PermanentError("the handler ended its transaction; it must not commit or roll back")


def note_failure(message: Message, error: Exception) -> list[object]:
    """Logs a failed attempt, and returns the values for FAIL."""
    log.warning("message %r failed on attempt %d", message.id, message.attempts, exc_info=error)
    text = f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}"[:8000]
    # ASCII fits every database encoding.
    storable = text.replace("\0", r"\x00").encode("ascii", "backslashreplace").decode()
    return [message._receipt, storable, isinstance(error, PermanentError)]


def note_recorded(message: Message, failed: Rows) -> None:
    if not failed[0][0]:
        log.error("this worker will not try message %r again: it has committed, or its lease has passed on", message.id)


def note_lost(message: Message) -> None:
    log.warning("the lease on message %r ran out before its handler started", message.id)


@contextmanager
def on_signals(stop: Callable[[], object]) -> Iterator[None]:
    """In the main thread, calls stop on the first SIGTERM or SIGINT, and leaves the second to act as usual."""
    numbers = [signal.SIGTERM, signal.SIGINT] if threading.current_thread() is threading.main_thread() else []

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def first(*_: object) -> None:
        restore()
        stop()

    previous = {number: signal.getsignal(number) for number in numbers}
    for number in numbers:
        signal.signal(number, first)
    try:
        yield
    finally:
        restore()
