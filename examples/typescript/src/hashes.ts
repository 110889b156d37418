// Digests that come out the same in every language.
import { createHash } from "node:crypto";
import canonicalize from "canonicalize";

export function bodyHash(body: Buffer | string): string {
  return createHash("sha256").update(body).digest("hex");
}

/** The digest of the body as canonical JSON (RFC 8785), where every number is a double. */
export function jsonHash(body: Buffer): string {
  return bodyHash(canonicalize(JSON.parse(body.toString())) ?? "");
}

export function idempotencyKey(consumer: string, messageId: string): string {
  return bodyHash(`${consumer}\0${messageId}`);
}
