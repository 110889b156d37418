"""Sends deposits, or books them in a ledger. examples/README.md shows how to run it."""

import json
import logging
import os
import sys
from typing import Any

import pika
import psycopg

import outbox
import rabbitmq
from inbox import Inbox, Message


def send(account: str, reference: str, cents: int) -> None:
    with psycopg.connect(os.environ["DATABASE_URL"], connect_timeout=10) as tx:
        tx.execute(
            "INSERT INTO deposits VALUES (%s::text, %s::text, %s::int) ON CONFLICT DO NOTHING",
            [reference, account, cents],
        )
        payload = json.dumps({"account": account, "cents": cents})
        message_id = outbox.enqueue(tx, "deposits", payload, key=account, dedup_key=reference)
    print(message_id)


def book(tx: psycopg.Connection[Any], message: Message, idempotency_key: str) -> None:
    deposit = json.loads(message.body)
    tx.execute(
        "INSERT INTO ledger (account, cents, idempotency_key) VALUES (%s::text, %s::int, %s::text)",
        [deposit["account"], deposit["cents"], idempotency_key],
    )


def consume() -> None:
    url = os.environ["RABBITMQ_URL"]
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.exchange_declare("outbox", "topic", durable=True)
        # Without a limit of its own, RabbitMQ 4 drops a message after 20 deliveries.
        arguments = {"x-queue-type": "quorum", "x-single-active-consumer": True, "x-delivery-limit": 1_000_000_000}
        channel.queue_declare("ledger", durable=True, arguments=arguments)
        channel.queue_bind("ledger", "outbox", "deposits")
    rabbitmq.consume(url, "ledger", Inbox(os.environ["DATABASE_URL"], "ledger", book))


if __name__ == "__main__":
    logging.basicConfig()
    match sys.argv[1:]:
        case ["send", account, reference, cents]:
            send(account, reference, int(cents))
        case ["consume"]:
            consume()
        case _:
            sys.exit("usage: bank.py send ACCOUNT REFERENCE CENTS | consume")
