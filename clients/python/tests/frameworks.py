"""Each library as its users hold it. As a program, this is a worker for test/workers."""

import asyncio
import logging
import os
import sys
import time

import outbox_relay

SYNC = ["psycopg", "psycopg2", "sqlalchemy", "sqlalchemy+psycopg2"]
ASYNC = ["asyncpg", "psycopg-async", "sqlalchemy-async", "sqlalchemy-async+psycopg"]


def source(name, url):
    library, _, driver = name.partition("+")
    if library == "psycopg":
        import psycopg.rows

        return lambda: psycopg.connect(url, row_factory=psycopg.rows.dict_row)
    if library == "psycopg2":
        import psycopg2.extras

        return lambda: psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
    if library == "psycopg-async":
        import psycopg

        return lambda: psycopg.AsyncConnection.connect(url)
    if library == "asyncpg":
        import asyncpg

        return lambda: asyncpg.connect(url)
    import sqlalchemy.ext.asyncio

    address = url.partition("?")[0].partition("://")[2]
    if library == "sqlalchemy":
        return sqlalchemy.create_engine(f"postgresql+{driver or 'psycopg'}://{address}")
    return sqlalchemy.ext.asyncio.create_async_engine(f"postgresql+{driver or 'asyncpg'}://{address}")


def effect_model():
    from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

    class Base(DeclarativeBase):
        pass

    class Effect(Base):
        __tablename__ = "effects"
        n: Mapped[int] = mapped_column(primary_key=True)
        message_id: Mapped[str]
        key: Mapped[str]

    return Effect


def writer(name):
    """Returns the library's own way to record an effect. For an async one, await its result."""
    insert = "INSERT INTO effects (message_id, key) VALUES (%s, %s)"
    if name.startswith("sqlalchemy"):
        model = effect_model()
        return lambda tx, m: (tx.add(model(message_id=m.id, key=m.key.decode())), tx.flush())[1]
    if name == "asyncpg":
        return lambda tx, m: tx.execute(insert % ("$1", "$2"), m.id, m.key.decode())
    return lambda tx, m: tx.cursor().execute(insert, (m.id, m.key.decode()))


def pause(message):
    if message.attempts == 1 and message.body == b"fail":
        raise RuntimeError("a passing failure")
    if message.attempts == 1 and message.body == b"hang":
        print("hanging", flush=True)
        return 60
    if message.body == b"slow":
        print("slow", flush=True)
        return 1
    return 0


def main(name):
    logging.basicConfig()
    if name == "django":
        from django.core.management import execute_from_command_line

        os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
        return execute_from_command_line(["manage.py", "consume", "billing", "shop.handlers.record", "--lease=2"])
    write, connect = writer(name), source(name, os.environ["DATABASE_URL"])

    def handle(tx, message):
        write(tx, message)
        outbox_relay.enqueue(tx, "done", message.id)
        time.sleep(pause(message))

    async def handle_async(tx, message):
        await write(tx, message)
        await outbox_relay.enqueue_async(tx, "done", message.id)
        await asyncio.sleep(pause(message))

    if name in SYNC:
        outbox_relay.Worker(connect, "billing", handle, lease=2).run()
    else:
        asyncio.run(outbox_relay.AsyncWorker(connect, "billing", handle_async, lease=2).run())


if __name__ == "__main__":
    main(sys.argv[1])
