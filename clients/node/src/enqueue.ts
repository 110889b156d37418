import { AsyncLocalStorage } from "node:async_hooks";
import { query, requireTransaction, toBase64 } from "./drivers.js";
import { TransactionError } from "./errors.js";
import { identifier } from "./schema.js";

/** What existing consumers rely on, by the names in SQL. The last three are Kafka's, and the others RabbitMQ's. */
export interface Properties {
  correlation_id?: string | number | bigint | null;
  reply_to?: string | null;
  priority?: number | null;
  expiration_ms?: number | null;
  content_encoding?: string | null;
  app_id?: string | null;
  headers?: Record<string, unknown> | null;
  partition?: number | null;
  timestamp?: Date | number | string | null;
  /** The key's base64, or its bytes. */
  key_base64?: string | Uint8Array | null;
}

/** The named arguments of the SQL function outbox.enqueue, and the schema that has it. */
export interface EnqueueOptions {
  schema?: string | null;
  key?: string | number | bigint | null;
  headers?: Record<string, unknown> | null;
  properties?: Properties | null;
  dedupKey?: string | number | bigint | null;
  lockKey?: boolean | null;
  id?: string | null;
  destination?: string | null;
  exchange?: string | null;
  type?: string | null;
  contentType?: string | null;
  deliverAt?: Date | string | null;
  expiresAt?: Date | string | null;
}

const sqlTypes = new Map(
  Object.entries({
    key: "text",
    headers: "jsonb",
    properties: "jsonb",
    dedupKey: "text",
    lockKey: "boolean",
    id: "uuid",
    destination: "text",
    exchange: "text",
    type: "text",
    contentType: "text",
    deliverAt: "timestamptz",
    expiresAt: "timestamptz",
  } satisfies Record<Exclude<keyof EnqueueOptions, "schema">, string>),
);

/** The handler's transaction. Work that the handler started keeps this object after that has ended. */
export const handling = new AsyncLocalStorage<{ transactionId: string | null }>();

/**
 * Adds a message, which is sent if and only if tx commits, and returns its id.
 * A string or bytes are sent as they are, null as a tombstone, and anything else as JSON.
 */
export async function enqueue(tx: object, topic: string, payload: unknown, options: EnqueueOptions = {}): Promise<string> {
  const body = encode(payload);
  const values = [text("topic", topic), ...(typeof body === "string" ? [body, null] : [null, toBase64(body)])];
  const { schema, ...named } = options;
  let sql = `SELECT ${identifier(schema)}.enqueue(?::text, ?::text, payload_binary => decode(?::text, 'base64')`;
  for (const [name, value] of Object.entries(named)) {
    const type = sqlTypes.get(name);
    if (!type) throw new TypeError(`enqueue has no option ${JSON.stringify(name)}`);
    if (value == null) continue;
    const encoded = name === "properties" ? encodeProperties(value) : name === "headers" ? toJSON(name, value) : text(name, value);
    if (name === "properties" && encoded === "{}") continue; // only a row with some needs a grant on their column
    sql += `, ${name.replace(/[A-Z]/, "_$&").toLowerCase()} => ?::text::${type}`;
    values.push(encoded);
  }
  sql += ")::text AS id";
  const transactionId = handling.getStore()?.transactionId;
  if (transactionId) {
    sql += " WHERE pg_current_xact_id()::text = ?::text";
    values.push(transactionId);
  }
  await requireTransaction(tx);
  const id = (await query(tx, sql, values)).at(0)?.id;
  if (!id) throw new TransactionError("a handler must enqueue in its own transaction, and this is another connection's");
  return id;
}

export function encode(payload: unknown): string | Uint8Array | null {
  if (typeof payload === "string") return payload.includes("\0") ? Buffer.from(payload) : payload; // which text cannot hold
  if (payload instanceof ArrayBuffer) return new Uint8Array(payload);
  if (payload === null || payload instanceof Uint8Array) return payload;
  if (payload === undefined) throw new TypeError("the payload has no JSON form; for a tombstone, pass null");
  return toJSON("the payload", payload);
}

function toJSON(name: string, whole: unknown): string {
  // JSON would make {} of these, without a word.
  const json = JSON.stringify(whole, (_, value: unknown) => {
    if (value instanceof Promise || value instanceof Map || value instanceof Set) {
      throw new TypeError(`${name} holds a ${value.constructor.name}, which has no JSON form`);
    }
    return value;
  }) as string | undefined;
  if (json === undefined) throw new TypeError(`${name} has no JSON form`);
  return json;
}

function encodeProperties(properties: unknown): string {
  if (typeof properties !== "object" || !properties || Symbol.iterator in properties) {
    throw new TypeError("properties must be a plain object");
  }
  const given = Object.entries(properties).filter(([, value]) => value != null);
  return toJSON("properties", Object.fromEntries(given.map(([name, value]) => [name, property(name, value)])));
}

function property(name: string, value: unknown): unknown {
  if (name === "key_base64" && value instanceof Uint8Array) return toBase64(value);
  // JSON would make null of these, which means unset.
  if ((typeof value === "number" || value instanceof Date) && !Number.isFinite(Number(value))) {
    throw new TypeError(`the property ${name} cannot be ${String(value)}`);
  }
  return typeof value === "bigint" ? String(value) : value;
}

function text(name: string, value: unknown): string {
  if (value instanceof Date) return value.toISOString();
  if (!["string", "number", "bigint", "boolean"].includes(typeof value)) throw new TypeError(`${name} cannot be of type ${typeof value}`);
  return String(value);
}
