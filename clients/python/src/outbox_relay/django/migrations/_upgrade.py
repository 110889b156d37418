from django.db import transaction
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

from outbox_relay._migrate import apply_next


def upgrade(_: object, editor: BaseDatabaseSchemaEditor) -> None:
    """Applies each file that the database lacks in a transaction of its own, so that its locks are short."""
    for schema in ("outbox", "inbox"):
        more = editor.connection.vendor == "postgresql"
        while more:
            with transaction.atomic(editor.connection.alias):
                more = apply_next(editor.connection, schema)
