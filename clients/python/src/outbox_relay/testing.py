"""For your tests. Each function takes any connection or session that enqueue takes."""

import json
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack
from uuid import UUID, uuid4

from ._drivers import Rows, query, query_async
from ._enqueue import encode
from ._schema import DEFAULT, bind, check

_ENQUEUED = """
    SELECT CAST(id AS text), topic, key, type, destination, CAST(coalesce(headers, '{}') AS text),
           coalesce(payload_binary, convert_to(payload, 'UTF8')), CAST(coalesce(properties, '{}') AS text)
    FROM outbox.messages WHERE coalesce(topic = CAST(%s AS text), true) ORDER BY seq"""
_DELIVER = """
    SELECT inbox.receive(CAST(%s AS text), CAST(%s AS text), CAST(%s AS bytea), CAST(%s AS bytea), CAST(%s AS text),
                         type => CAST(%s AS text))"""
_CLEAR = """
    DO $$
    DECLARE name regclass;
    BEGIN
        FOR name IN SELECT to_regclass(t) FROM unnest(ARRAY['outbox.messages', 'inbox.parked', 'inbox.ready',
            'inbox.claims', 'inbox.starts']) t WHERE to_regclass(t) IS NOT NULL
        LOOP
            EXECUTE 'DELETE FROM ' || name;
        END LOOP;
    END $$"""


@dataclass(frozen=True)
class Enqueued:
    id: UUID
    topic: str
    key: str | None
    type: str | None
    destination: str
    headers: dict[str, Any]
    body: bytes | None
    properties: dict[str, Any]

    def json(self) -> Any:
        return json.loads(self.body or b"")


class Delivery(TypedDict, total=False):
    id: str
    topic: str
    key: str
    type: str


def enqueued(db: object, topic: str | None = None, *, schema: str = DEFAULT) -> list[Enqueued]:
    """The outbox's messages in order, with those of the transaction that is open on db."""
    return _read(query(db, bind(check(schema), _ENQUEUED), [topic]))


async def enqueued_async(db: object, topic: str | None = None, *, schema: str = DEFAULT) -> list[Enqueued]:
    return _read(await query_async(db, bind(check(schema), _ENQUEUED), [topic]))


def deliver(db: object, consumer: str, payload: object, **fields: Unpack[Delivery]) -> None:
    """Puts a message into the inbox, as `relay receive` would, for a worker's drain."""
    query(db, _DELIVER, _delivery(consumer, payload, fields))


async def deliver_async(db: object, consumer: str, payload: object, **fields: Unpack[Delivery]) -> None:
    await query_async(db, _DELIVER, _delivery(consumer, payload, fields))


def clear(db: object, *, schema: str = DEFAULT) -> None:
    """Deletes every message and claim, for tests that commit."""
    query(db, bind(check(schema), _CLEAR))


async def clear_async(db: object, *, schema: str = DEFAULT) -> None:
    await query_async(db, bind(check(schema), _CLEAR))


def _delivery(consumer: str, payload: object, fields: Delivery) -> list[object]:
    body, key = (text.encode() if isinstance(text, str) else text for text in (encode(payload), fields.get("key")))
    return [consumer, fields.get("id", str(uuid4())), body, key, fields.get("topic"), fields.get("type")]


def _read(rows: Rows) -> list[Enqueued]:
    found = []
    for row_id, topic, key, kind, to, headers, stored, properties in rows:
        body = None if stored is None else bytes(stored)
        found.append(Enqueued(UUID(row_id), topic, key, kind, to, json.loads(headers), body, json.loads(properties)))
    return found
