import os

import psycopg

from inbox import Inbox, Message


def roll_back(tx, message, idempotency_key):
    raise psycopg.Rollback


Inbox(os.environ["DATABASE_URL"], "python", roll_back).process(Message("1", None, None, None, None, {}, b""))
