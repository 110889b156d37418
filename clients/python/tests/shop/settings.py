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
if "SHOP_SCHEMA" in os.environ:
    OUTBOX_RELAY_SCHEMA, OUTBOX_RELAY_ID_NAMESPACE = os.environ["SHOP_SCHEMA"], "shop"
INSTALLED_APPS = ["outbox_relay.django", "shop"]
