import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { test } from "node:test";
import vectors from "../vectors.json" with { type: "json" };
import { bodyHash, idempotencyKey, jsonHash } from "./dist/hashes.js";
import { deriveId } from "./dist/outbox.js";

const functions = {
  derived_ids: deriveId,
  idempotency_keys: idempotencyKey,
  body_hashes: (body) => bodyHash(Buffer.from(body, "hex")),
  json_hashes: (body) => jsonHash(Buffer.from(body)),
};

for (const [group, compute] of Object.entries(functions)) {
  test(group, () => {
    assert.notEqual(vectors[group].length, 0);
    for (const { input, want } of vectors[group]) assert.equal(compute(...input), want, JSON.stringify(input));
  });
}
