"""Enqueues messages in the caller's transaction, on psycopg 3."""

import hashlib
import uuid
from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg.rows import scalar_row
from psycopg.types.json import Jsonb

_ENQUEUE = """
    SELECT outbox.enqueue(%s::text, %s::text, key => %s::text, headers => %s::jsonb, dedup_key => %s::text,
                          lock_key => %s::boolean, destination => %s::text)"""


def enqueue(
    tx: psycopg.Connection[Any],
    topic: str,
    payload: str,
    *,
    key: str | None = None,
    headers: Mapping[str, str] | None = None,
    dedup_key: str | None = None,
    lock_key: bool = False,
    destination: str | None = None,
) -> uuid.UUID:
    """Returns the message's id. It is sent if, and only if, tx commits."""
    values = [topic, payload, key, Jsonb(dict(headers)) if headers else None, dedup_key, lock_key, destination]
    with tx.cursor(row_factory=scalar_row) as cursor:
        message_id: uuid.UUID = next(cursor.execute(_ENQUEUE, values))
    return message_id


def derive_id(topic: str, dedup_key: str) -> uuid.UUID:
    """The id that enqueue gives a message with this dedup_key."""
    digest = bytearray(hashlib.sha256(f"{topic}\0{dedup_key}".encode()).digest()[:16])
    digest[6] = digest[6] & 0x0F | 0x80
    digest[8] = digest[8] & 0x3F | 0x80
    return uuid.UUID(bytes=bytes(digest))
