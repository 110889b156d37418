"""A Celery application with no settings. The broker comes from CELERY_BROKER_URL."""

from celery import Celery

app = Celery("tasks")


@app.task(bind=True)
def add(self, x, y):
    print(f"task {self.request.id} got {x + y} on try {self.request.retries}")
    if not self.request.retries:
        raise self.retry(countdown=0)
