"""Feeds an Inbox from a RabbitMQ queue, on pika."""

import json
import logging
import time
from typing import NoReturn

import pika
from pika.exceptions import AMQPError

from inbox import Inbox, Message

_log = logging.getLogger(__name__)


def consume(url: str, queue: str, inbox: Inbox) -> NoReturn:
    """Runs until the process ends, which is safe at any moment."""
    while True:
        try:
            with pika.BlockingConnection(pika.URLParameters(url)) as connection:
                _drain(connection, queue, inbox)
        except (AMQPError, OSError) as error:
            _log.warning("waiting for RabbitMQ: %r", error)
        time.sleep(1)


def _drain(connection: pika.BlockingConnection, queue: str, inbox: Inbox) -> None:
    inbox.sleep = connection.sleep  # answers heartbeats
    channel = connection.channel()
    channel.basic_qos(prefetch_count=1)
    next_upkeep = 0.0
    for delivery, properties, body in channel.consume(queue, inactivity_timeout=1):
        if delivery and delivery.delivery_tag and properties:
            inbox.process(_message(delivery.routing_key, properties, body or b""))
            channel.basic_ack(delivery.delivery_tag)
        if time.monotonic() >= next_upkeep:
            inbox.upkeep()
            next_upkeep = time.monotonic() + 1


def _message(topic: str | bytes | None, properties: pika.BasicProperties, body: bytes) -> Message:
    headers = {_text(name): _bytes(value) for name, value in (properties.headers or {}).items() if value is not None}
    return Message(
        id=_text(properties.message_id) or None,
        topic=_text(topic),
        key=headers.get("outbox-key"),
        type=_text(properties.type) or None,
        content_type=_text(properties.content_type) or None,
        headers=headers,
        body=body,
    )


def _text(value: str | bytes | None) -> str:
    """pika gives bytes for a string that is not UTF-8."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value or ""


def _bytes(value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    return (value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)).encode()
