// For your tests. Each function takes a transaction, or what a worker takes.
import { randomUUID } from "node:crypto";
import { fromBase64, query, toBase64 } from "./drivers.js";
import { encode } from "./enqueue.js";
import { identifier } from "./schema.js";

export interface Enqueued {
  id: string;
  topic: string;
  key: string | null;
  type: string | null;
  destination: string;
  headers: Record<string, unknown>;
  properties: Record<string, unknown>;
  body: Buffer | null;
  json(): unknown;
}

/** The outbox's messages in order, with those of the transaction that is open on db. */
export async function enqueued(db: object, topic?: string, { schema }: { schema?: string } = {}): Promise<Enqueued[]> {
  const rows = await query(
    db,
    `SELECT id::text, topic, key, type, destination, coalesce(headers, '{}')::text AS headers,
            coalesce(properties, '{}')::text AS properties,
            encode(coalesce(payload_binary, convert_to(payload, 'UTF8')), 'base64') AS body
     FROM ${identifier(schema)}.messages WHERE coalesce(topic = ?::text, true) ORDER BY seq`,
    [topic ?? null],
  );
  return rows.map((row) => ({
    id: String(row.id),
    topic: String(row.topic),
    key: row.key,
    type: row.type,
    destination: String(row.destination),
    headers: JSON.parse(String(row.headers)) as Record<string, unknown>,
    properties: JSON.parse(String(row.properties)) as Record<string, unknown>,
    body: fromBase64(row.body),
    json: () => JSON.parse(String(fromBase64(row.body))) as unknown,
  }));
}

/** Puts a message into the inbox, as `relay receive` would, for a worker's drain. */
export async function deliver(
  db: object,
  consumer: string,
  payload: unknown,
  { id = randomUUID(), key, topic, type }: { id?: string; key?: string; topic?: string; type?: string } = {},
): Promise<void> {
  await query(db, "SELECT inbox.receive(?::text, ?::text, decode(?::text, 'base64'), decode(?::text, 'base64'), ?::text, type => ?::text)", [
    consumer,
    id,
    toBase64(encode(payload)),
    toBase64(key),
    topic ?? null,
    type ?? null,
  ]);
}

/** Deletes every message and claim, for tests that commit. */
export async function clear(db: object, { schema }: { schema?: string } = {}): Promise<void> {
  await query(
    db,
    `DO $$
     DECLARE name regclass;
     BEGIN
       FOR name IN SELECT to_regclass(t) FROM unnest(ARRAY['inbox.parked', 'inbox.ready', 'inbox.claims', 'inbox.starts']) t
         WHERE to_regclass(t) IS NOT NULL
       LOOP
         EXECUTE 'DELETE FROM ' || name;
       END LOOP;
       BEGIN
         DELETE FROM ${identifier(schema)}.messages;
       EXCEPTION WHEN undefined_table THEN NULL; -- a consumer may have no outbox
       END;
     END $$`,
  );
}
