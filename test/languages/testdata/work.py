import os

from inbox import Inbox, Message


def work(tx, message, idempotency_key):
    tx.execute("SELECT work()")


Inbox(os.environ["DATABASE_URL"], "python", work).process(Message("order-17", None, None, None, None, {}, b""))
