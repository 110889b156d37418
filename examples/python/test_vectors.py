import json
import unittest
from pathlib import Path

from hashes import body_hash, idempotency_key, json_hash
from outbox import derive_id

VECTORS = json.loads((Path(__file__).parent.parent / "vectors.json").read_bytes())


class Vectors(unittest.TestCase):
    def check(self, group, compute):
        self.assertTrue(VECTORS[group])
        for vector in VECTORS[group]:
            with self.subTest(vector):
                self.assertEqual(vector["want"], compute(*vector["input"]))

    def test_derived_ids(self):
        self.check("derived_ids", lambda topic, key: str(derive_id(topic, key)))

    def test_idempotency_keys(self):
        self.check("idempotency_keys", idempotency_key)

    def test_body_hashes(self):
        self.check("body_hashes", lambda body: body_hash(bytes.fromhex(body)))

    def test_json_hashes(self):
        self.check("json_hashes", lambda body: json_hash(body.encode()))
