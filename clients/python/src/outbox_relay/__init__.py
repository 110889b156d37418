"""Enqueue and consume messages inside your own PostgreSQL transactions. For Django, see outbox_relay.django."""

from ._async_worker import AsyncWorker
from ._enqueue import EnqueueOptions, Properties, enqueue, enqueue_async
from ._errors import PermanentError, TransactionError
from ._inbox import Message
from ._migrate import include_name, migrate
from ._worker import Worker

__all__ = [
    "AsyncWorker",
    "EnqueueOptions",
    "Message",
    "PermanentError",
    "Properties",
    "TransactionError",
    "Worker",
    "enqueue",
    "enqueue_async",
    "include_name",
    "migrate",
]
