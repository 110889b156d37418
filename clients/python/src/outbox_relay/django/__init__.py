"""Add "outbox_relay.django" to INSTALLED_APPS, for the migrations and the command consume."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Unpack
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, connections, reset_queries, transaction

import outbox_relay
from outbox_relay import EnqueueOptions, Message, TransactionError
from outbox_relay._databases import WRITE, Database

from . import _settings

__all__ = ["Worker", "enqueue"]


def enqueue(topic: str, payload: object, *, using: str = DEFAULT_DB_ALIAS, **options: Unpack[EnqueueOptions]) -> UUID:
    """outbox_relay.enqueue inside transaction.atomic(using). The default schema is the setting OUTBOX_RELAY_SCHEMA."""
    if options.get("schema") is None:
        options["schema"] = _settings.schema()
    return outbox_relay.enqueue(connections[using], topic, payload, **options)


class Worker(outbox_relay.Worker):
    """Runs handler(message) inside transaction.atomic(using).

    A write to another database would not roll back with it, and fails unless that is named in outside.
    """

    def __init__(
        self,
        consumer: str,
        handler: Callable[[Message], object],
        *,
        using: str = DEFAULT_DB_ALIAS,
        outside: Collection[str] = (),
        lease: float = 30,
        poll: float = 1,
        listen: bool = True,
    ) -> None:
        def guarded(_: object, message: Message) -> object:
            with ExitStack() as guards:
                for alias in set(connections) - {using, *outside}:
                    guards.enter_context(connections[alias].execute_wrapper(_refuse_writes))
                return handler(message)

        if inspect.iscoroutinefunction(handler):
            raise TypeError("the handler is async, and Django has no async transactions")
        self._using = using
        super().__init__(_Alias(using), consumer, guarded, lease=lease, poll=poll, listen=listen)

    def run(self) -> None:
        if not transaction.get_autocommit(self._using):
            raise TransactionError("a worker cannot run inside a transaction; in a test, call drain")
        super().run()


def _refuse_writes(execute: Callable[..., object], sql: object, params: object, many: bool, context: Any) -> object:
    if isinstance(sql, str) and WRITE.match(sql):
        raise TransactionError(
            f"the handler writes to the database {context['connection'].alias!r}, outside its transaction, "
            "so a retry would write again; if that is meant, name it in outside"
        )
    return execute(sql, params, many, context)


class _Alias(Database):
    def __init__(self, alias: str) -> None:
        self.alias = alias

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        connection = connections[self.alias]
        if not connection.in_atomic_block:
            reset_queries()  # no request ends to do these
            for used in connections.all(initialized_only=True):
                if used.errors_occurred and not used.in_atomic_block:
                    used.close_if_unusable_or_obsolete()
        with transaction.atomic(self.alias):
            yield connection

    @contextmanager
    def listener(self) -> Iterator[Any]:
        connection: Any = connections[self.alias]
        # Not Django's own, which may belong to its pool.
        with closing(connection.Database.connect(**connection.get_connection_params())) as own:
            yield own

    def close(self) -> None:
        if not connections[self.alias].in_atomic_block:
            connections[self.alias].close()

    def is_nested(self) -> bool:
        return bool(connections[self.alias].savepoint_ids)
