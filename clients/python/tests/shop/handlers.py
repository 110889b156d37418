import time

from frameworks import pause

from outbox_relay.django import enqueue

from .models import Effect


def record(message):
    Effect.objects.create(message_id=message.id, key=message.key.decode())
    enqueue("done", message.id)
    time.sleep(pause(message))
