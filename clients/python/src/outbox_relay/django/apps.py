from django.apps import AppConfig


class OutboxRelayConfig(AppConfig):
    name = "outbox_relay.django"
    label = "outbox_relay"
