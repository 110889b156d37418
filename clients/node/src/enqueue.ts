import { AsyncLocalStorage } from "node:async_hooks";
import { query, requireTransaction, toBase64 } from "./drivers.js";
import { TransactionError } from "./errors.js";
import { identifier } from "./schema.js";

/** The named arguments of the SQL function outbox.enqueue, and the schema that has it. */
export interface EnqueueOptions {
  schema?: string | null;
  key?: string | number | bigint | null;
  headers?: Record<string, unknown> | null;
  /** By their names in SQL, such as reply_to. */
  properties?: Record<string, unknown> | null;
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
    sql += `, ${name.replace(/[A-Z]/, "_$&").toLowerCase()} => ?::text::${type}`;
    values.push(type === "jsonb" ? JSON.stringify(value) : text(name, value));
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
  // JSON would make {} of these, without a word.
  const json = JSON.stringify(payload, (_, value: unknown) => {
    if (value instanceof Promise || value instanceof Map || value instanceof Set) {
      throw new TypeError(`the payload holds a ${value.constructor.name}, which has no JSON form`);
    }
    return value;
  }) as string | undefined;
  if (json === undefined) throw new TypeError("the payload has no JSON form; for a tombstone, pass null");
  return json;
}

function text(name: string, value: unknown): string {
  if (value instanceof Date) return value.toISOString();
  if (!["string", "number", "bigint", "boolean"].includes(typeof value)) throw new TypeError(`${name} cannot be of type ${typeof value}`);
  return String(value);
}
