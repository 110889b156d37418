import asyncio
import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from frameworks import source
from sqlalchemy import MetaData

import outbox_relay

TESTS = Path(__file__).parent
REPOSITORY = TESTS.parents[2]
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


def test_alembic_leaves_the_tables_alone(url):
    def changes(**options):
        with source("sqlalchemy", url).connect() as connection:
            context = MigrationContext.configure(connection, opts={"include_schemas": True, **options})
            return compare_metadata(context, MetaData())

    assert "remove_table" in [change[0] for change in changes()]
    assert changes(include_name=outbox_relay.include_name) == []


def test_django(url):
    environment = {**os.environ, "DATABASE_URL": url, "DJANGO_SETTINGS_MODULE": "shop.settings"}
    assert "OK" in run(sys.executable, "-m", "django", "test", "shop.cases", env=environment, cwd=TESTS)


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
