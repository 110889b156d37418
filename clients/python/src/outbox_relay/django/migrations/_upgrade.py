from django.db import transaction
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

from outbox_relay._migrate import apply_next
from outbox_relay.django import _settings


def upgrade(_: object, editor: BaseDatabaseSchemaEditor) -> None:
    """Applies each file that the database lacks in a transaction of its own, so that its locks are short."""
    for schema, id_namespace in ((_settings.schema(), _settings.id_namespace()), ("inbox", None)):
        more = editor.connection.vendor == "postgresql"
        while more:
            with transaction.atomic(editor.connection.alias):
                more = apply_next(editor.connection, schema, id_namespace)
