import os
from urllib.parse import urlsplit

url = urlsplit(os.environ["DATABASE_URL"])
default = {
    "ENGINE": "django.db.backends.postgresql",
    "NAME": url.path[1:],
    "USER": url.username,
    "HOST": url.hostname,
    "PORT": url.port,
}
DATABASES = {"default": default, "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
INSTALLED_APPS = ["outbox_relay.django", "shop"]
