from typing import Any

from django.core.management.commands import flush
from django.db import connections

from outbox_relay.django import _settings
from outbox_relay.testing import clear


class Command(flush.Command):
    """TransactionTestCase cleans up with flush, which knows only the tables of models."""

    def handle(self, *args: Any, **options: Any) -> None:
        super().handle(*args, **options)
        connection = connections[options["database"]]
        # Only a test case can pass this option, so a flush by hand leaves the messages alone.
        if "inhibit_post_migrate" in options and connection.vendor == "postgresql":
            clear(connection, schema=_settings.schema())
