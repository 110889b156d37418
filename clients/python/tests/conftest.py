import os
import uuid

import psycopg
import pytest

SERVER, _, TEMPLATE = os.environ["DATABASE_URL"].partition("?")[0].rpartition("/")


def new_database(template):
    name = "t" + uuid.uuid4().hex
    with psycopg.connect(f"{SERVER}/postgres", autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    return f"{SERVER}/{name}".replace("postgres://", "postgresql://")


@pytest.fixture
def url():
    return new_database(TEMPLATE)


@pytest.fixture
def empty_url():
    return new_database("template0")


@pytest.fixture
def db(url):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE TABLE effects (n bigserial PRIMARY KEY, message_id text, key text)")
        yield connection
