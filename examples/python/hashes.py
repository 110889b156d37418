"""Digests that come out the same in every language."""

import hashlib
import json

import rfc8785


def body_hash(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


def json_hash(body: bytes) -> str:
    """The digest of the body as canonical JSON (RFC 8785), where every number is a double."""
    return body_hash(rfc8785.dumps(json.loads(body, parse_int=float)))


def idempotency_key(consumer: str, message_id: str) -> str:
    return body_hash(f"{consumer}\0{message_id}".encode())
