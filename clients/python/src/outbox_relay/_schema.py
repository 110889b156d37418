"""What follows from the name of an outbox's schema. It must agree with internal/pgschema."""

import hashlib
import re

DEFAULT = "outbox"

# What could mean something to a string or a dollar quote around the name, or to a driver that looks for placeholders.
_SPECIAL = re.compile(r"[^\w .\xa0-\U0010ffff-]", re.ASCII)


def check(schema: str) -> str:
    if not isinstance(schema, str) or not 0 < len(schema.encode()) < 64 or re.search(r"[\0-\x1f\x7f-\x9f]", schema):
        raise ValueError(f"{schema!r:.80} is not a schema's name: expected 1 to 63 bytes, with no control character")
    if schema in ("inbox", "information_schema") or schema.startswith("pg_"):
        raise ValueError(f"the schema {schema!r} is reserved: give the outbox one of its own")
    return schema


def lock_space(schema: str) -> int:
    if schema == DEFAULT:
        return 1869968482
    return int.from_bytes(hashlib.sha256(schema.encode()).digest()[:4]) >> 4 << 3


def identifier(schema: str) -> str:
    if check(schema) == DEFAULT:
        return schema
    escaped = _escape(schema, "\\")
    return f'"{schema}"' if escaped == schema else f'U&"{escaped}"'


def literal(text: str) -> str:
    escaped = _escape(text, "\\u")
    return f"'{text}'" if escaped == text else f"E'{escaped}'"


def bind(schema: str, sql: str) -> str:
    """Turns SQL on the default schema into SQL on this one."""
    if schema == DEFAULT:
        return sql
    quoted = '"' + schema.replace('"', '""') + '"'
    reg_name = literal(quoted) if _SPECIAL.search(schema) else f"'{quoted}'"
    pairs = {
        "'outbox.": reg_name[:-1] + ".",
        "outbox.": identifier(schema) + ".",
        "to_regnamespace('outbox')": f"to_regnamespace({reg_name})",
        "CREATE SCHEMA outbox": f"CREATE SCHEMA {identifier(schema)}",
        "pg_notify('outbox'": f"pg_notify('outbox_{lock_space(schema)}'",
        f' {lock_space(DEFAULT)} spells "outb".': "",
        str(lock_space(DEFAULT)): str(lock_space(schema)),
    }
    return re.sub("|".join(map(re.escape, pairs)), lambda match: pairs[match[0]], sql)


def _escape(text: str, prefix: str) -> str:
    return _SPECIAL.sub(lambda match: f"{prefix}{ord(match[0]):04x}", text)
