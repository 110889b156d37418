from argparse import ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.module_loading import import_string

from outbox_relay.django import Worker


class Command(BaseCommand):
    help = "Runs a consumer's messages until SIGTERM or SIGINT, each inside transaction.atomic."

    def add_arguments(self, parser: ArgumentParser) -> None:
        aliases = list(connections)
        parser.add_argument("consumer", help="the RELAY_CONSUMER of `relay receive`")
        parser.add_argument("handler", help="the dotted path of a function that takes a message")
        parser.add_argument("--database", default=DEFAULT_DB_ALIAS, choices=aliases, help="the one with the inbox")
        parser.add_argument("--outside", action="append", default=[], choices=aliases, help="another one to write to")
        parser.add_argument("--lease", type=float, default=30, help="seconds that an attempt may sit idle (30)")
        parser.add_argument("--poll", type=float, default=1, help="seconds between an idle worker's looks (1)")
        parser.add_argument("--no-listen", action="store_true", help="only poll, as behind a transaction pooler")

    def handle(self, *args: object, **options: Any) -> None:
        try:
            worker = Worker(
                options["consumer"],
                import_string(options["handler"]),
                using=options["database"],
                outside=options["outside"],
                lease=options["lease"],
                poll=options["poll"],
                listen=not options["no_listen"],
            )
        except (ImportError, TypeError, ValueError) as error:
            raise CommandError(error) from error
        self.stdout.write(f"Consuming as {options['consumer']!r}")
        worker.run()
