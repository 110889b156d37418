"""Django's own runner runs these, on a database that its migrations make."""

from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.test import TestCase, TransactionTestCase

import outbox_relay
from outbox_relay import TransactionError, testing
from outbox_relay.django import Worker, enqueue

from .handlers import record
from .models import Effect


def errors():
    with connection.cursor() as cursor:
        cursor.execute("SELECT error FROM inbox.parked")
        return str(cursor.fetchall())


class InsideATestsTransaction(TestCase):
    databases = {"default", "other"}

    def test_a_handler_commits_with_its_claim(self):
        for message_id, body in [("1", "fine"), ("1", "fine"), ("2", "fail")]:
            testing.deliver(connection, "billing", body, id=message_id, key=message_id)
        with self.assertLogs("outbox_relay"):
            Worker("billing", record).drain()
        self.assertEqual(Effect.objects.filter(message_id="1").count(), 1)
        self.assertEqual(len(testing.enqueued(connection, "done")), Effect.objects.count())
        self.assertEqual(testing.enqueued(connection)[0].body, b"1")

    def test_a_write_to_another_database_is_refused_unless_named(self):
        def handle(message):
            with transaction.atomic("other"):
                Effect.objects.using("other").create(message_id=message.id)

        testing.deliver(connection, "billing", "x")
        testing.deliver(connection, "audit", "x")
        with self.assertLogs("outbox_relay"):
            Worker("billing", handle).drain()
        self.assertIn("outside its transaction", errors())
        Worker("audit", handle, outside=["other"]).drain()
        self.assertEqual(Effect.objects.using("other").count(), 1)

    def test_a_handler_that_asks_for_a_rollback_has_failed(self):
        testing.deliver(connection, "billing", "x")
        with self.assertLogs("outbox_relay"):
            Worker("billing", lambda _: transaction.set_rollback(True)).drain()
        self.assertIn("TransactionManagementError", errors())

    def test_run_refuses_a_transaction(self):
        self.assertRaises(TransactionError, Worker("billing", record).run)


class Committing(TransactionTestCase):
    def test_enqueue_needs_atomic_and_follows_it(self):
        self.assertEqual(testing.enqueued(connection), [], "the other test's rows are gone")
        self.assertRaisesRegex(TransactionError, "transaction.atomic", enqueue, "orders", {})
        with transaction.atomic(), connection.cursor() as cursor:
            outbox_relay.enqueue(cursor, "orders", {"share": "100%"})
            with transaction.atomic():
                enqueue("orders", "undone")
                transaction.set_rollback(True)
        call_command("flush", "--no-input")
        self.assertEqual([m.json() for m in testing.enqueued(connection)], [{"share": "100%"}])

    test_the_same_again = test_enqueue_needs_atomic_and_follows_it

    def test_consume_names_a_missing_handler(self):
        self.assertRaisesRegex(CommandError, "misspelt", call_command, "consume", "billing", "shop.handlers.misspelt")
