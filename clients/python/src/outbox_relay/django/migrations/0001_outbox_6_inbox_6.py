from django.db import migrations

from ._upgrade import upgrade


class Migration(migrations.Migration):
    initial = True
    atomic = False
    # Going back drops nothing, since the tables may hold messages.
    operations = [migrations.RunPython(upgrade, migrations.RunPython.noop)]
