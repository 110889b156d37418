// Enqueues messages in the caller's transaction, on pg.
import { createHash } from "node:crypto";
import type { ClientBase } from "pg";

export interface Outgoing {
  topic: string;
  payload: string;
  key?: string;
  headers?: Record<string, string>;
  dedupKey?: string;
  lockKey?: boolean;
  destination?: string;
}

/** Returns the message's id. It is sent if, and only if, the transaction that is open on tx commits. */
export async function enqueue(tx: ClientBase, m: Outgoing): Promise<string> {
  const { rows } = await tx.query<{ id: string }>(
    `SELECT outbox.enqueue($1::text, $2::text, key => $3::text, headers => $4::jsonb, dedup_key => $5::text,
                           lock_key => $6::boolean, destination => $7::text) AS id`,
    [m.topic, m.payload, m.key, m.headers, m.dedupKey, m.lockKey ?? false, m.destination],
  );
  return rows[0].id;
}

/** The id that enqueue gives a message with this dedupKey. */
export function deriveId(topic: string, dedupKey: string): string {
  const digest = createHash("sha256").update(`${topic}\0${dedupKey}`).digest();
  digest[6] = (digest[6] & 0x0f) | 0x80;
  digest[8] = (digest[8] & 0x3f) | 0x80;
  return digest.toString("hex", 0, 16).replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}
