from django.db import models


class Effect(models.Model):
    n = models.BigAutoField(primary_key=True)
    message_id = models.TextField()
    key = models.TextField()

    class Meta:
        db_table = "effects"
