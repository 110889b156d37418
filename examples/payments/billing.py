"""billing in Python, behind `relay receive`. Its argument is the merchant's address at the card processor."""

import json
import os
import sys
from typing import Any
from urllib.request import Request, urlopen

import psycopg

from outbox_relay import Message, Worker


def capture(tx: psycopg.Connection[Any], message: Message) -> None:
    if message.type != "order.paid":
        return
    order = message.json()
    # No transaction can undo the charge, so the idempotency key covers that.
    body = json.dumps({"order": order["id"], "cents": order["cents"]}).encode()
    request = Request(sys.argv[1] + "/charges", body, {"Idempotency-Key": message.idempotency_key})
    with urlopen(request, timeout=3) as response:
        charge = json.load(response)
    tx.execute("INSERT INTO payments VALUES (%s, %s, %s)", [order["id"], order["cents"], charge["id"]])


def connect() -> psycopg.Connection[Any]:
    return psycopg.connect(os.environ["DATABASE_URL"], connect_timeout=10)


# The table has no unique key, so that a second effect would show.
with connect() as setup:
    setup.execute("CREATE TABLE IF NOT EXISTS payments (order_id bigint, cents integer, charge_id bigint)")
Worker(connect, os.environ["RELAY_CONSUMER"], capture, lease=5).run()
