"""Gives each message one effect in the database, on psycopg 3. For one thread."""

import base64
import json
import logging
import random
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, LiteralString, NamedTuple, TypeVar

import psycopg
from psycopg.types.json import Jsonb

from hashes import body_hash, idempotency_key

MAX_ATTEMPTS = 5
# Failures that look like the database's cost no attempt, but a handler can cause them every time.
MAX_FREE_FAILURES = 20

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_REFUSALS = {"IB001": "no_id", "IB002": "conflict", "IB003": "too_old"}
_BAD_TIME = ("22007", "22008", "22009")
# Connection, serialization or deadlock, resources, shutdown, read-only.
_PASSING_CODES = ("08", "40", "53", "57P", "25006")
_RFC_3339 = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)")

# The timeouts keep a stuck consumer from holding a claim that a rival waits for.
_LIMIT = """
    SELECT set_config('statement_timeout', '30s', true),
           set_config('idle_in_transaction_session_timeout', '30s', true)"""
_CLAIM = """
    SELECT CASE WHEN NOT inbox.claim(%s::text, %s::text, %s::text, %s::text::timestamptz) THEN 'duplicate'
                WHEN inbox.is_blocked(%s::text, %s::bytea) THEN 'waiting' ELSE 'new' END"""
_PARK = """
    SELECT inbox.park(%s::text, %s::text, %s::text, %s::text, %s::bytea, %s::bytea,
                      %s::text, %s::jsonb, %s::text, %s::text, %s::int)"""
_LEASE = """
    SELECT id, claim_id, topic, key, type, content_type, headers, body
    FROM inbox.lease_parked(%s::text, interval '1 minute', true, %s::bigint)"""
_REPARK = "SELECT inbox.repark(%s::bigint, %s::text, %s::text, %s::int)"


@dataclass(frozen=True)
class Message:
    id: str | None
    topic: str | None
    key: bytes | None
    type: str | None
    content_type: str | None
    headers: Mapping[str, bytes]
    body: bytes


# A handler gets the open transaction, the message, and the idempotency key for
# outside APIs. It must not commit or roll back; to fail, it raises.
Handler = Callable[[psycopg.Connection[Any], Message, str], None]


class _Refusal(NamedTuple):
    reason: str
    error: str
    attempts: int = 0
    free: bool = False


class Inbox:
    def __init__(self, database_url: str, consumer: str, handler: Handler) -> None:
        self._url, self._consumer, self._handler = database_url, consumer, handler
        self._connection: psycopg.Connection[Any] | None = None
        # A broker's client replaces this with a sleep that keeps its connection alive.
        self.sleep: Callable[[float], None] = time.sleep

    def process(self, m: Message) -> None:
        """Returns once the message has had its effect or is parked. Only then acknowledge it."""
        claimed_hash = m.headers.get("outbox-sha256")
        written = m.headers.get("outbox-due-at", m.headers.get("outbox-created-at"))
        refusal: _Refusal | None
        if claimed_hash is not None and claimed_hash.strip().lower() != body_hash(m.body).encode():
            refusal = _Refusal("corrupt", "the body does not match the header outbox-sha256")
        elif written is not None and not _RFC_3339.fullmatch(written.strip()):
            refusal = _Refusal("corrupt", "outbox-due-at or outbox-created-at is not an RFC 3339 time")
        else:
            refusal = self._settle(m, written.decode() if written else None, None)
        if refusal is None:
            return
        headers = {_storable(name): _encode_header(value) for name, value in m.headers.items()}
        self._query(_PARK, [
            self._consumer, refusal.reason, _storable(refusal.error), _usable_id(m), m.body, m.key or None,
            _storable(m.topic), Jsonb(headers), _storable(m.type), _storable(m.content_type), refusal.attempts,
        ])  # fmt: skip
        _log.warning("parked %r: %s", m.id, refusal.reason)

    def upkeep(self) -> None:
        """Runs the parked messages that may run, and deletes a batch of old claims. Call it every second or so."""
        parked_id = 0
        while rows := self._query(_LEASE, [self._consumer, parked_id]):
            parked_id, claim_id, topic, key, type_, content_type, stored, body = rows[0]
            headers = {name: _decode_header(value) for name, value in (stored or {}).items()}
            m = Message(claim_id, topic, key, type_, content_type, headers, body or b"")
            # Its age and digest passed when it came, or an operator has overruled them.
            if refusal := self._settle(m, None, parked_id):
                self._query(_REPARK, [parked_id, refusal.reason, _storable(refusal.error), refusal.attempts])
                _log.warning("parked %r again: %s", m.id, refusal.reason)
            self.sleep(0)
        self._query("SELECT inbox.expire()", [])

    def _settle(self, m: Message, written: str | None, parked_id: int | None) -> _Refusal | None:
        attempts = free = 0
        while (refusal := self._persist(partial(self._attempt, m, written, parked_id))) and refusal.reason == "failed":
            if refusal.free and free < MAX_FREE_FAILURES:
                free += 1
                self.sleep(min(0.01 * 2**free, 0.5) * random.uniform(0.5, 1))
                continue
            attempts += 1
            if attempts == MAX_ATTEMPTS:
                return refusal._replace(attempts=attempts)
            self.sleep(0.1 * 2**attempts)
        return refusal

    def _attempt(self, m: Message, written: str | None, parked_id: int | None) -> _Refusal | None:
        """Claims and handles in one transaction. What it raises is not the message's fault."""
        tx, state = self._connect(), None
        order_key = None if parked_id else m.key or None
        claim = [self._consumer, _usable_id(m), body_hash(m.body), written, self._consumer, order_key]
        try:
            with tx.transaction() as block:
                tx.execute(_LIMIT)
                [(claimed,)] = tx.execute(_CLAIM, claim)
                if parked_id and tx.execute("SELECT inbox.unpark(%s::bigint)", [parked_id]).fetchone() != (True,):
                    raise psycopg.Rollback(block)  # discarded since it was leased
                state = claimed
                if state == "waiting":
                    raise psycopg.Rollback(block)
                if state == "new":
                    try:
                        self._handler(tx, m, idempotency_key(self._consumer, m.id or ""))
                    except psycopg.Rollback as rollback:  # the block would swallow it, as if the work were done
                        raise RuntimeError("the handler rolled back") from rollback
                    # This fails if the handler swallowed an SQL error, where COMMIT would quietly roll back.
                    tx.execute("SELECT 1")
        except Exception as error:
            code = (error.sqlstate if isinstance(error, psycopg.Error) else None) or ""
            if state is None and code in (*_REFUSALS, *_BAD_TIME):
                return _Refusal(_REFUSALS.get(code, "corrupt"), str(error))
            if state != "new":
                raise
            self._connect().execute("SELECT 1")  # raises if an outage is to blame
            _log.warning("the handler failed on %r: %r", m.id, error)
            return _Refusal("failed", repr(error), free=code.startswith(_PASSING_CODES))
        return _Refusal("waiting", "an earlier message of its key is parked") if state == "waiting" else None

    def _query(self, sql: LiteralString, values: list[Any] | dict[str, Any]) -> list[Any]:
        def run() -> list[Any]:
            cursor = self._connect().execute(sql, values)
            return cursor.fetchall() if cursor.description else []

        return self._persist(run)

    def _persist(self, work: Callable[[], _T]) -> _T:
        # The message stays in hand: each return to the queue would count toward its delivery limit.
        while True:
            try:
                return work()
            except psycopg.Error as error:
                _log.warning("waiting for the database: %r", error)
                if self._connection:
                    self._connection.close()  # after a failover it may lead to a standby
                self.sleep(1)

    def _connect(self) -> psycopg.Connection[Any]:
        if self._connection is None or self._connection.closed:
            self._connection = psycopg.connect(
                self._url, autocommit=True, connect_timeout=10, keepalives_idle=30, tcp_user_timeout=60_000
            )
        return self._connection


def _usable_id(m: Message) -> str | None:
    return m.id if m.id and m.id.strip() and _storable(m.id) == m.id else None


def _storable(text: str | None) -> str | None:
    """Postgres text can hold neither a zero nor a lone surrogate."""
    return text and text.replace("\0", r"\x00").encode(errors="replace").decode()


def _encode_header(value: bytes) -> str | dict[str, str]:
    text = value.decode(errors="surrogateescape")
    return text if _storable(text) == text else {"base64": base64.b64encode(value).decode()}


def _decode_header(value: object) -> bytes:
    if isinstance(value, dict) and "base64" in value:
        return base64.b64decode(value["base64"])
    return (value if isinstance(value, str) else json.dumps(value)).encode()
