"""Django's own runner runs these, with the setting OUTBOX_RELAY_SCHEMA."""

from django.conf import settings
from django.db import connection, transaction
from django.test import TransactionTestCase

from outbox_relay import testing
from outbox_relay.django import enqueue


class InAnotherSchema(TransactionTestCase):
    def test_migrate_enqueue_and_flush_follow_the_settings(self):
        with transaction.atomic():
            enqueue("orders", "x")
            derived = enqueue("orders.created", "x", dedup_key="order-42")
        self.assertEqual(str(derived), "2d3d3346-6178-8ae7-b5d0-b85f5726970b")
        self.assertEqual(len(testing.enqueued(connection, schema=settings.OUTBOX_RELAY_SCHEMA)), 2)

    test_the_same_again = test_migrate_enqueue_and_flush_follow_the_settings
