from django.conf import settings

from outbox_relay._schema import DEFAULT, check


def schema() -> str:
    return check(getattr(settings, "OUTBOX_RELAY_SCHEMA", DEFAULT))


def id_namespace() -> str | None:
    return getattr(settings, "OUTBOX_RELAY_ID_NAMESPACE", None)
