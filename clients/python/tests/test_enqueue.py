import asyncio
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import uuid4

import asyncpg
import pytest
from frameworks import effect_model, source
from sqlalchemy import event
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from outbox_relay import TransactionError, enqueue, enqueue_async, testing

AWKWARD = "100% %s :name::text $1 ? 'größe' 注文"
LATER = datetime(2999, 1, 1, tzinfo=UTC)
OPTIONS = {"key": AWKWARD, "headers": {"a": AWKWARD}, "lock_key": True, "type": "t", "expires_at": LATER}
OPTIONS["properties"] = {"timestamp": LATER, "headers": {"n": 1}, "expiration_ms": timedelta(seconds=2), "app_id": None}


def check(db):
    [m] = testing.enqueued(db)
    assert (m.topic, m.key, m.headers, m.type, m.json()) == (AWKWARD, AWKWARD, {"a": AWKWARD}, "t", [AWKWARD])
    assert m.properties == {"timestamp": "2999-01-01T00:00:00+00:00", "headers": {"n": 1}, "expiration_ms": 2000}
    assert db.execute("SELECT expires_at FROM outbox.messages").fetchone() == (LATER,)


HOLDERS = {
    "psycopg": lambda url: source("psycopg", url)(),
    "psycopg2": lambda url: source("psycopg2", url)(),
    "session": lambda url: Session(source("sqlalchemy", url)),
    "scoped session": lambda url: scoped_session(sessionmaker(source("sqlalchemy+psycopg2", url))),
    "connection": lambda url: source("sqlalchemy", url).connect(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_message_follows_its_transaction(holder, url, db):
    tx = HOLDERS[holder](url)
    enqueue(tx.cursor() if holder.startswith("psycopg") else tx, "undone", b"\xff")
    assert [m.body for m in testing.enqueued(tx)] == [b"\xff"]
    tx.rollback()
    enqueue(tx, AWKWARD, [AWKWARD], **OPTIONS)
    tx.commit()
    tx.close()
    check(db)


@pytest.mark.parametrize("name", ["psycopg-async", "sqlalchemy-async", "sqlalchemy-async+psycopg"])
def test_an_async_message_follows_its_transaction(name, url, db):
    async def main():
        connect = source(name, url)
        async with await connect() if callable(connect) else AsyncSession(connect) as tx:
            await enqueue_async(tx, "undone", b"\xff")
            assert [m.body for m in await testing.enqueued_async(tx)] == [b"\xff"]
            await tx.rollback()
            await enqueue_async(tx, AWKWARD, [AWKWARD], **OPTIONS)
            await tx.commit()
            with pytest.raises(TypeError, match="_async"):
                enqueue(tx, "t", "x")

    asyncio.run(main())
    check(db)


def test_asyncpg_through_a_pool(url, db):
    async def main():
        async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as connection:
            with pytest.raises(TypeError, match="not a pool"):
                await enqueue_async(pool, "t", "x")
            with pytest.raises(TransactionError):
                await enqueue_async(connection, "t", "x")
            async with connection.transaction():
                await enqueue_async(connection, AWKWARD, [AWKWARD], **OPTIONS)

    asyncio.run(main())
    check(db)


def test_autocommit_is_refused(url, db):
    second = source("psycopg2", url)()
    second.autocommit = True
    engine = source("sqlalchemy", url).execution_options(isolation_level="AUTOCOMMIT")
    for holder in [db, second, Session(engine)]:
        with pytest.raises(TransactionError, match="no transaction is open"):
            enqueue(holder, "t", "x")
    with pytest.raises(TypeError, match="or an engine"):
        enqueue(engine, "t", "x")

    async def main():
        async with AsyncSession(source("sqlalchemy-async", url).execution_options(isolation_level="AUTOCOMMIT")) as tx:
            with pytest.raises(TransactionError):
                await enqueue_async(tx, "t", "x")

    asyncio.run(main())
    assert testing.enqueued(db) == []


def test_a_session_takes_its_locks_first_and_can_enqueue_while_it_flushes(url, db):
    with Session(source("sqlalchemy", url)) as session:
        event.listen(session, "after_flush", lambda *_: enqueue(session, "flushed", None))
        session.add(effect_model()(message_id="m", key="k"))
        enqueue(session, "later", None)
        assert [m.topic for m in testing.enqueued(session)] == ["flushed", "later"]


def test_payloads_and_bad_options(db):
    own = uuid4()
    with db.transaction():
        for payload in ["", "a\0b", bytearray(b"x"), None, {"total": Decimal("1.10"), "at": LATER.date()}]:
            enqueue(db, "t", payload, key=42)
        assert enqueue(db, "own", 0, id=own) == own
        for error, options in [
            (TypeError, {"dedupkey": "x"}),
            (TypeError, {"key": object()}),
            (ValueError, {"deliver_at": datetime(2999, 1, 1)}),
            (ValueError, {"properties": {"timestamp": datetime(2999, 1, 1)}}),
            (TypeError, {"properties": {"key_base64": b"AP8="}}),
        ]:
            with pytest.raises(error):
                enqueue(db, "t", "x", **options)
    bodies = [b"", b"a\0b", b"x", None, b'{"total":"1.10","at":"2999-01-01"}']
    assert [(m.key, m.body) for m in testing.enqueued(db, "t")] == [("42", body) for body in bodies]
    testing.clear(db)
    assert testing.enqueued(db) == []


def test_ids_are_those_of_every_language(db):
    vectors = json.loads((Path(__file__).parents[3] / "examples/vectors.json").read_text(encoding="utf-8"))
    with db.transaction():
        ids = [str(enqueue(db, v["input"][0], "x", dedup_key=v["input"][1])) for v in vectors["derived_ids"]]
    assert ids and ids == [v["want"] for v in vectors["derived_ids"]]
