import json
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import TypedDict, Unpack
from uuid import UUID

from ._drivers import Rows, query, query_async
from ._errors import TransactionError
from ._schema import DEFAULT, identifier


@dataclass
class Handling:
    """The handler's transaction. A task that the handler started keeps this after it has ended."""

    transaction_id: str | None = None


handling: ContextVar[Handling | None] = ContextVar("outbox_relay.handling", default=None)


class Properties(TypedDict, total=False):
    """What existing consumers rely on. The last three are Kafka's, and the others RabbitMQ's."""

    correlation_id: str | int | UUID | None
    reply_to: str | None
    priority: int | None
    expiration_ms: int | timedelta | None
    content_encoding: str | None
    app_id: str | None
    headers: Mapping[str, object] | None
    partition: int | None
    timestamp: datetime | int | str | None
    key_base64: str | None


class EnqueueOptions(TypedDict, total=False):
    """The named arguments of the SQL function outbox.enqueue, and the schema that has it."""

    schema: str | None
    key: str | int | UUID | None
    headers: Mapping[str, object] | None
    properties: Properties | None
    dedup_key: str | int | UUID | None
    lock_key: bool
    id: UUID | str | None
    destination: str | None
    exchange: str | None
    type: str | None
    content_type: str | None
    deliver_at: datetime | None
    expires_at: datetime | None


_TYPES = {
    "headers": "jsonb",
    "properties": "jsonb",
    "lock_key": "boolean",
    "id": "uuid",
    "deliver_at": "timestamptz",
    "expires_at": "timestamptz",
}


def enqueue(tx: object, topic: str, payload: object, **options: Unpack[EnqueueOptions]) -> UUID:
    """Adds a message, which is sent if and only if tx commits, and returns its id.

    A str or bytes payload is sent as it is, None as a tombstone, and anything else as JSON.
    """
    return _id(query(tx, *_statement(topic, payload, options), in_transaction=True))


async def enqueue_async(tx: object, topic: str, payload: object, **options: Unpack[EnqueueOptions]) -> UUID:
    """enqueue for an async connection or session."""
    return _id(await query_async(tx, *_statement(topic, payload, options), in_transaction=True))


def encode(payload: object) -> str | bytes | None:
    if isinstance(payload, bytearray | memoryview):
        return bytes(payload)
    if isinstance(payload, str) and "\0" in payload:  # which a text column cannot hold
        return payload.encode()
    if payload is None or isinstance(payload, str | bytes):
        return payload
    return json.dumps(payload, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_json)


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, UUID | Decimal):
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form; encode it yourself")


def _statement(topic: str, payload: object, options: EnqueueOptions) -> tuple[str, list[object]]:
    if unknown := options.keys() - EnqueueOptions.__optional_keys__:
        raise TypeError(f"enqueue got an unexpected argument {min(unknown)!r}")
    body = encode(payload)
    values: list[object] = [topic, *((None, body) if isinstance(body, bytes) else (body, None))]
    schema = options.pop("schema", None)
    sql = f"SELECT CAST({identifier(DEFAULT if schema is None else schema)}.enqueue("
    sql += "CAST(%s AS text), CAST(%s AS text), payload_binary => CAST(%s AS bytea)"
    for name, value in options.items():
        _require_zone(name, value)
        if name == "properties" and isinstance(value, Mapping):
            # None for an empty one, since only a row with properties needs a grant on their column.
            value = {key: _property(key, item) for key, item in value.items() if item is not None} or None
        if value is not None:
            sql += f", {name} => CAST(CAST(%s AS text) AS {_TYPES.get(name, 'text')})"
            values.append(encode(value) if _TYPES.get(name) == "jsonb" else _text(name, value))
    sql += ") AS text)"
    if (current := handling.get()) and current.transaction_id:
        sql += " WHERE CAST(pg_current_xact_id() AS text) = %s"
        values.append(current.transaction_id)
    return sql, values


def _require_zone(name: str, value: object) -> None:
    if isinstance(value, datetime) and value.utcoffset() is None:
        raise ValueError(f"{name} has no time zone; use datetime.now(UTC) or the like")


def _property(name: str, value: object) -> object:
    _require_zone(name, value)
    if name == "expiration_ms" and isinstance(value, timedelta):
        return value // timedelta(milliseconds=1)
    if name == "key_base64" and isinstance(value, bytes | bytearray | memoryview):
        # b64encode returns bytes too, so either reading would send some callers' records to a wrong partition.
        raise TypeError("key_base64 must be a str: pass base64.b64encode(key).decode()")
    return value


def _text(name: str, value: object) -> str:
    if isinstance(value, Enum):
        value = value.value
    if not isinstance(value, str | int | UUID | datetime):  # str() of anything else may differ between runs
        raise TypeError(f"{name} cannot be a {type(value).__name__}")
    return str(value)


def _id(rows: Rows) -> UUID:
    if not rows:
        raise TransactionError("a handler must enqueue in its own transaction, and this is another connection's")
    return UUID(rows[0][0])
