import asyncio
import inspect
import threading
import time

import psycopg
import pytest
from frameworks import ASYNC, SYNC, source, writer
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import outbox_relay
from outbox_relay import testing


@pytest.fixture(params=SYNC + ASYNC)
def name(request):
    return request.param


def worker(name, url, *steps, **options):
    """A worker whose handler calls each step, and awaits the result where that is needed."""

    def handle(tx, message):
        for step in steps:
            step(tx, message)

    async def handle_async(tx, message):
        for step in steps:
            if inspect.isawaitable(result := step(tx, message)):
                await result

    if name in SYNC:
        return outbox_relay.Worker(source(name, url), "billing", handle, **options)
    return outbox_relay.AsyncWorker(source(name, url), "billing", handle_async, **options)


def complete(result):
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def sql(name, text):
    if name.startswith("sqlalchemy"):
        from sqlalchemy import text as statement

        return lambda tx, _: tx.execute(statement(text))
    return lambda tx, _: tx.execute(text) if name == "asyncpg" else tx.cursor().execute(text)


def column(db, text):
    return [row[0] for row in db.execute(text)]


def eventually(check):
    deadline = time.monotonic() + 60
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(autouse=True)
def slow_retries(db):
    db.execute("SELECT inbox.configure('billing', retry_min => '1 hour')")


def test_a_failure_undoes_the_work_and_holds_only_its_key(name, url, db):
    def fail(_, message):
        if message.json() == "fail":
            raise RuntimeError("100% :broken \0 \ud800")

    for n, (key, body) in enumerate([("a", '"fail"'), ("a", "1"), ("b", "2"), ("c", "not JSON")]):
        testing.deliver(db, "billing", body, id=str(n), key=key)
    assert complete(worker(name, url, writer(name), fail).drain()) == 3
    assert column(db, "SELECT message_id FROM effects") == ["2"]
    assert column(db, "SELECT run_after IS NULL FROM inbox.parked ORDER BY id") == [False, False, True]
    assert column(db, "SELECT error FROM inbox.parked ORDER BY id")[0].startswith("RuntimeError: 100% :broken")


def test_the_message_is_whole(name, url, db):
    db.execute(r"""SELECT inbox.receive('billing', 'm', '\x00ff', '\xfe', 'orders',
        '{"text": "größe", "binary": {"base64": "AP8="}, "number": 1}', 'paid', 'a/b')""")
    seen = []
    complete(worker(name, url, lambda _, message: seen.append(message)).drain())
    [m] = seen
    assert (m.id, m.body, m.key, m.topic, m.type, m.content_type) == ("m", b"\0\xff", b"\xfe", "orders", "paid", "a/b")
    assert (m.headers, m.attempts) == ({"text": "größe", "binary": b"\0\xff", "number": "1"}, 1)
    assert [m.idempotency_key] == column(db, "SELECT inbox.idempotency_key('billing', 'm')")


def test_a_handler_that_rolls_back_has_failed(name, url, db):
    testing.deliver(db, "billing", "x", key="a")
    complete(worker(name, url, writer(name), sql(name, "ROLLBACK")).drain())
    assert "must not commit or roll back" in column(db, "SELECT error FROM inbox.parked WHERE run_after IS NULL")[0]


def test_a_handlers_commit_is_refused(name, url, db):
    testing.deliver(db, "billing", "x", key="a")
    complete(worker(name, url, writer(name), sql(name, "COMMIT")).drain())
    assert "must not commit or roll back" in column(db, "SELECT error FROM inbox.parked")[0]
    assert column(db, "SELECT count(*) FROM effects UNION ALL SELECT count(*) FROM inbox.claims") == [0, 0]


def test_a_connection_that_comes_with_a_statement_still_commits(url, db):
    def connect():
        connection = psycopg.connect(url)
        connection.execute("SET statement_timeout = '10s'")
        return connection

    async def connect_async():
        connection = await psycopg.AsyncConnection.connect(url)
        await connection.execute("SET statement_timeout = '10s'")
        return connection

    for kind, function in [(outbox_relay.Worker, connect), (outbox_relay.AsyncWorker, connect_async)]:
        testing.deliver(db, "billing", "x", key="a")
        complete(kind(function, "billing", writer("psycopg")).drain())
    assert column(db, "SELECT count(*) FROM effects") == [2]


def test_a_write_through_another_session_is_refused_unless_marked(url, db):
    engine, async_engine, write = source("sqlalchemy", url), source("sqlalchemy-async", url), writer("sqlalchemy")

    def handle(_, message):
        with Session(engine.execution_options(outbox_relay_writes=message.id == "marked")) as other:
            write(other, message)
            other.commit()

    async def handle_async(_, message):
        async with AsyncSession(async_engine) as other:
            await write(other, message)
            await other.commit()

    for consumer, message_id in [("billing", "plain"), ("billing", "marked"), ("audit", "async")]:
        testing.deliver(db, consumer, "x", id=message_id, key=message_id)
    outbox_relay.Worker(engine, "billing", handle).drain()
    complete(outbox_relay.AsyncWorker(async_engine, "audit", handle_async).drain())
    assert column(db, "SELECT message_id FROM effects") == ["marked"]
    assert column(db, "SELECT count(*) FROM inbox.parked WHERE error LIKE '%another session%'") == [2]


def test_a_handler_that_swallows_a_database_error_has_failed(url, db):
    def swallow(tx, _):
        with pytest.raises(Exception, match="zero"):
            tx.cursor().execute("SELECT 1 / 0")

    testing.deliver(db, "billing", "x")
    worker("psycopg2", url, swallow).drain()
    assert column(db, "SELECT reason FROM inbox.parked") == ["failed"]


@pytest.mark.parametrize("name", ["sqlalchemy", "sqlalchemy-async"])
def test_a_sessions_commit_does_not_split_the_effect_from_the_claim(name, url, db):
    testing.deliver(db, "billing", "x", key="a")
    complete(worker(name, url, writer(name), lambda tx, _: tx.commit(), lambda *_: 1 / 0).drain())
    assert column(db, "SELECT count(*) FROM effects UNION ALL SELECT count(*) FROM inbox.claims") == [0, 0]


def test_a_handler_cannot_enqueue_on_another_connection(name, url, db):
    def elsewhere(*_):
        with db.transaction():
            outbox_relay.enqueue(db, "done", "x")

    testing.deliver(db, "billing", "x")
    complete(worker(name, url, elsewhere).drain())
    assert "another connection's" in column(db, "SELECT error FROM inbox.parked")[0]
    assert testing.enqueued(db) == []


@pytest.mark.filterwarnings("ignore:coroutine")
def test_work_that_is_returned_and_not_done_is_a_failure(url, db):
    testing.deliver(db, "billing", "x")
    outbox_relay.Worker(source("psycopg", url), "billing", lambda *_: asyncio.sleep(0)).drain()
    assert "has not done" in column(db, "SELECT error FROM inbox.parked")[0]


def test_a_worker_is_woken_and_outlasts_the_loss_of_its_connections(name, url, db):
    running = worker(name, url, writer(name), lambda _, m: m.id == "last" and running.stop(), poll=3600)
    thread = threading.Thread(target=lambda: complete(running.run()), daemon=True)
    thread.start()
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    eventually(lambda: column(db, f"SELECT 1 {others} AND query LIKE 'LISTEN%' AND state = 'idle'"))
    for message_id in ["first", "last"]:
        db.execute(f"SELECT pg_terminate_backend(pid, 10000) {others} AND query NOT LIKE 'LISTEN%'")
        testing.deliver(db, "billing", "x", id=message_id, key="a")
        db.execute("NOTIFY inbox, 'billing'")
        eventually(lambda: column(db, "SELECT count(*) FROM inbox.parked") == [0])
        eventually(lambda: not column(db, f"SELECT 1 {others} AND state <> 'idle'"))
    thread.join(60)
    assert not thread.is_alive()
    assert column(db, "SELECT message_id FROM effects ORDER BY n") == ["first", "last"]


def test_a_missing_inbox_ends_the_worker(name, empty_url):
    with pytest.raises(Exception, match='schema "inbox" does not exist'):
        complete(worker(name, empty_url).run())
