import { fromBase64, type Row } from "./drivers.js";
import { PermanentError } from "./errors.js";

/** One attempt at a message. */
export interface Message {
  id: string;
  topic: string | null;
  key: Buffer | null;
  type: string | null;
  contentType: string | null;
  headers: Record<string, string | Buffer>;
  /** null is a tombstone. */
  body: Buffer | null;
  /** 1 on the first. */
  attempts: number;
  /** The same on every attempt. Pass it to outside APIs, whose effects no rollback can undo. */
  idempotencyKey: string;
  /** The body, parsed. If it is not JSON, the message is parked at once. */
  json(): unknown;
}

// Each name is one word, since Knex's hooks often rename the columns of a result.
export const takeSql = `
  SELECT receipt, message_id AS id, topic, encode(key, 'base64') AS key, type, content_type AS media, headers::text,
         encode(body, 'base64') AS body, attempts::text, idempotency_key AS idempotency
  FROM inbox.take(?::text, 1, ?::text::interval)`;

export function readMessage(row: Row): Message {
  const body = fromBase64(row.body);
  const headers = Object.entries(JSON.parse(row.headers ?? "{}") as object);
  return {
    id: String(row.id),
    topic: row.topic,
    key: fromBase64(row.key),
    type: row.type,
    contentType: row.media,
    headers: Object.fromEntries(headers.map(([name, value]) => [name, readHeader(value)])),
    body,
    attempts: Number(row.attempts),
    idempotencyKey: String(row.idempotency),
    json() {
      try {
        return JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(body ?? undefined)) as unknown;
      } catch (error) {
        throw new PermanentError(`the body is not JSON: ${String(error)}`);
      }
    },
  };
}

function readHeader(value: unknown): string | Buffer {
  if (typeof value === "string") return value;
  const encoded = (value as { base64?: unknown } | null)?.base64;
  return typeof encoded === "string" ? Buffer.from(encoded, "base64") : JSON.stringify(value);
}
