import asyncio
import os
import subprocess
import sys
from functools import partial
from importlib.resources import files
from pathlib import Path

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from frameworks import source
from sqlalchemy import MetaData

import outbox_relay
from outbox_relay import testing

TESTS = Path(__file__).parent
REPOSITORY = TESTS.parents[2]
ODD = """Shop's "é" $$ $body$ \\ %s/ ? :p1 outbox.x"""
DEFINITIONS = """SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace::regnamespace::text LIKE '%box'
    UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname LIKE '%box' ORDER BY 1"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("name", ["sqlalchemy", "sqlalchemy+psycopg2", "sqlalchemy-async"])
def test_migrate_makes_what_the_relay_does(name, empty_url, db):
    def upgrade(connection):
        for schema in ["outbox", "inbox", "outbox"]:
            outbox_relay.migrate(connection, schema)

    async def upgrade_async(engine):
        async with engine.begin() as connection:
            await connection.run_sync(upgrade)

    if "async" in name:
        asyncio.run(upgrade_async(source(name, empty_url)))
    else:
        with source(name, empty_url).begin() as connection:
            upgrade(connection)
    with psycopg.connect(empty_url) as made:
        assert made.execute(DEFINITIONS).fetchall() == db.execute(DEFINITIONS).fetchall() != []


def test_another_schema_is_what_the_relay_prints(empty_url):
    schemas = ["Tenant 7", ODD]
    environment = {**os.environ, "RELAY_SCHEMA": ",".join(schemas)}
    printed = subprocess.check_output(
        ["go", "run", "./cmd/relay", "migrate", "--print"], cwd=REPOSITORY, env=environment
    )
    definitions = """SELECT pg_get_functiondef(oid) FROM pg_proc WHERE oid >= 16384
        UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger ORDER BY 1"""
    with psycopg.connect(empty_url) as tx:
        tx.execute(printed)
        want = tx.execute(definitions).fetchall()
        tx.rollback()
        for schema in schemas * 2:
            outbox_relay.migrate(tx, schema)
        assert tx.execute(definitions).fetchall() == want != []


@pytest.mark.parametrize("name", ["sqlalchemy", "sqlalchemy+psycopg2", "sqlalchemy-async", "psycopg", "psycopg2"])
def test_a_schemas_name_stays_a_name(name, url):
    def use(tx):
        outbox_relay.migrate(tx, ODD)
        ids = [outbox_relay.enqueue(tx, "t", "x", dedup_key="d", schema=schema) for schema in (ODD, None)]
        assert [m.id for m in testing.enqueued(tx, schema=ODD)] == ids[:1] != ids[1:]
        testing.clear(tx, schema=ODD)
        assert (testing.enqueued(tx, schema=ODD), len(testing.enqueued(tx))) == ([], 1)

    async def use_async(engine):
        async with engine.begin() as connection:
            await connection.run_sync(use)

    if "async" in name:
        asyncio.run(use_async(source(name, url)))
    else:
        with source(name, url).begin() if "sqlalchemy" in name else source(name, url)() as tx:
            use(tx)


def test_migrate_refuses_strangers_and_copies(url):
    with psycopg.connect(url) as tx:
        tx.execute("ALTER SCHEMA outbox RENAME TO copy; CREATE TABLE public.schema_migrations (version serial)")
        with pytest.raises(RuntimeError, match="copied or renamed"):
            outbox_relay.migrate(tx, "copy")
        with pytest.raises(ValueError, match="1 to 63 bytes"):
            outbox_relay.migrate(tx, "é" * 32)
        with pytest.raises(psycopg.errors.DuplicateObject, match="already has schema_migrations"):
            outbox_relay.migrate(tx, "public")


def test_alembic_leaves_the_tables_alone(url):
    def changes(**options):
        with source("sqlalchemy", url).connect() as connection:
            context = MigrationContext.configure(connection, opts={"include_schemas": True, **options})
            return compare_metadata(context, MetaData())

    assert "remove_table" in [change[0] for change in changes()]
    assert changes(include_name=outbox_relay.include_name) == []
    with psycopg.connect(url) as tx:
        outbox_relay.migrate(tx, "shop")
    assert changes(include_name=partial(outbox_relay.include_name, schemas=["shop"])) == []


@pytest.mark.parametrize(("cases", "extra"), [("shop.cases", {}), ("shop.tenant", {"SHOP_SCHEMA": ODD})])
def test_django(cases, extra, url):
    environment = {**os.environ, **extra, "DATABASE_URL": url, "DJANGO_SETTINGS_MODULE": "shop.settings"}
    assert "OK" in run(sys.executable, "-m", "django", "test", cases, env=environment, cwd=TESTS)


def test_each_version_of_the_schemas_has_a_django_migration():
    outbox, inbox = (len(list((REPOSITORY / "migrations" / schema).iterdir())) for schema in ["outbox", "inbox"])
    names = [file.name[5:] for file in files("outbox_relay").joinpath("django", "migrations").iterdir()]
    assert f"outbox_{outbox}_inbox_{inbox}.py" in names


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_works_installed_elsewhere(origin, tmp_path, empty_url):
    package = f"git+{REPOSITORY.as_uri()}#subdirectory=clients/python"
    if origin == "wheel":
        [package] = (TESTS.parent / "dist").glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-build-isolation", "--target", tmp_path, package)
    program = f"""
import outbox_relay, psycopg
with psycopg.connect({empty_url!r}) as tx:
    outbox_relay.migrate(tx, "outbox")
    print(outbox_relay.__file__, outbox_relay.enqueue(tx, "orders.created", "x", dedup_key="order-42"))"""
    assert run(sys.executable, "-c", program, cwd=tmp_path).split() == [
        str(tmp_path / "outbox_relay/__init__.py"),
        "94152e3b-a299-8790-b434-97999fef2788",
    ]
    assert (tmp_path / "outbox_relay/py.typed").exists()
