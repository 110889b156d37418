// Gives each message one effect in the database, on pg.
import { isUtf8 } from "node:buffer";
import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";
import { bodyHash, idempotencyKey } from "./hashes.js";

const MAX_ATTEMPTS = 5;
// Failures that look like the database's cost no attempt, but a handler can cause them every time.
const MAX_FREE_FAILURES = 20;

export interface Message {
  id?: string;
  topic?: string;
  key?: Buffer;
  type?: string;
  contentType?: string;
  headers: Map<string, Buffer>;
  body: Buffer;
}

/** Works through tx, and must not commit or roll back; to fail, it throws. The key is for outside APIs. */
export type Handler = (tx: pg.ClientBase, message: Message, idempotencyKey: string) => Promise<void>;

interface Refusal {
  reason: string;
  error: string;
  attempts?: number;
  free?: boolean;
}

interface ParkedRow {
  id: string;
  claim_id: string;
  topic: string | null;
  key: Buffer | null;
  type: string | null;
  content_type: string | null;
  headers: Record<string, unknown> | null;
  body: Buffer | null;
}

const REFUSALS: Partial<Record<string, string>> = {
  IB001: "no_id", IB002: "conflict", IB003: "too_old",
  22007: "corrupt", 22008: "corrupt", 22009: "corrupt", // no such time
};
// Connection, serialization or deadlock, resources, shutdown, read-only.
const PASSING_CODES = /^(08|40|53|57P|25006)/;
const RFC_3339 = /^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)$/;

// The timeouts keep a stuck consumer from holding a claim that a rival waits for.
const BEGIN = "BEGIN; SET LOCAL statement_timeout = '30s'; SET LOCAL idle_in_transaction_session_timeout = '30s'";
const CLAIM = `
  SELECT CASE WHEN NOT inbox.claim($1::text, $2::text, $3::text, $4::text::timestamptz) THEN 'duplicate'
              WHEN inbox.is_blocked($1::text, nullif($5::bytea, '')) THEN 'waiting' ELSE 'new' END AS state`;
const PARK = `
  SELECT inbox.park($1::text, $2::text, $3::text, $4::text, $5::bytea, nullif($6::bytea, ''),
                    $7::text, $8::jsonb, $9::text, $10::text, $11::int)`;
const LEASE = "SELECT * FROM inbox.lease_parked($1::text, interval '1 minute', true, $2::bigint)";
const REPARK = "SELECT inbox.repark($1::bigint, $2::text, $3::text, $4::int)";
const UNPARK = "SELECT 1 WHERE inbox.unpark($1::bigint)";

export class Inbox {
  private readonly pool: pg.Pool;

  constructor(databaseUrl: string, private readonly consumer: string, private readonly handler: Handler) {
    this.pool = new pg.Pool({ connectionString: databaseUrl, connectionTimeoutMillis: 10_000, query_timeout: 60_000 });
    // Without listeners a lost connection ends the process. The next query reports it.
    this.pool.on("error", () => undefined).on("connect", (client) => client.on("error", () => undefined));
  }

  /** Resolves once the message has had its effect or is parked. Only then acknowledge it. */
  async process(m: Message): Promise<void> {
    const header = (name: string): string | undefined => m.headers.get(name)?.toString().trim();
    const claimedHash = header("outbox-sha256");
    const written = header("outbox-due-at") ?? header("outbox-created-at");
    let refusal: Refusal | undefined;
    if (claimedHash !== undefined && claimedHash.toLowerCase() !== bodyHash(m.body)) {
      refusal = { reason: "corrupt", error: "the body does not match the header outbox-sha256" };
    } else if (written !== undefined && !RFC_3339.test(written)) {
      refusal = { reason: "corrupt", error: "outbox-due-at or outbox-created-at is not an RFC 3339 time" };
    } else {
      refusal = await this.settle(m, written);
    }
    if (!refusal) return;
    const headers = [...m.headers].map(([name, value]) => [storable(name), encodeHeader(value)]);
    await this.query(PARK, [
      this.consumer, refusal.reason, storable(refusal.error), usableId(m), m.body, m.key, storable(m.topic),
      JSON.stringify(Object.fromEntries(headers)), storable(m.type), storable(m.contentType), refusal.attempts ?? 0,
    ]);
    console.warn("parked %j: %s", m.id, refusal.reason);
  }

  /** Runs the parked messages that may run, and deletes a batch of old claims. Call it every second or so. */
  async upkeep(): Promise<void> {
    let row: ParkedRow | undefined;
    while ((row = (await this.query<ParkedRow>(LEASE, [this.consumer, row?.id ?? 0])).at(0))) {
      // Its age and digest passed when it came, or an operator has overruled them.
      const refusal = await this.settle(fromRow(row), undefined, row.id);
      if (refusal) {
        await this.query(REPARK, [row.id, refusal.reason, storable(refusal.error), refusal.attempts ?? 0]);
        console.warn("parked %j again: %s", row.claim_id, refusal.reason);
      }
    }
    await this.query("SELECT inbox.expire()", []);
  }

  private async settle(m: Message, written?: string, parkedId?: string): Promise<Refusal | undefined> {
    for (let attempts = 0, free = 0; ; ) {
      const refusal = await persist(() => this.attempt(m, written, parkedId));
      if (refusal?.reason !== "failed") return refusal;
      if (refusal.free && free < MAX_FREE_FAILURES) {
        await sleep(Math.min(10 * 2 ** ++free, 500) * (1 - Math.random() / 2));
        continue;
      }
      if (++attempts === MAX_ATTEMPTS) return { ...refusal, attempts };
      await sleep(100 * 2 ** attempts);
    }
  }

  /** Claims and handles in one transaction. What it throws is not the message's fault. */
  private async attempt(m: Message, written?: string, parkedId?: string): Promise<Refusal | undefined> {
    const tx = await this.pool.connect();
    let state: string | undefined;
    let ended = false;
    try {
      await tx.query(BEGIN);
      const claim = [this.consumer, usableId(m), bodyHash(m.body), written, parkedId ? null : m.key];
      const [claimed] = (await tx.query<{ state: string }>(CLAIM, claim)).rows;
      if (parkedId && !(await tx.query(UNPARK, [parkedId])).rowCount) return undefined; // discarded since it was leased
      state = claimed.state;
      if (state === "new") {
        await tx.query("SAVEPOINT inbox_handler");
        await this.handler(tx, m, idempotencyKey(this.consumer, m.id ?? ""));
        // This fails if the handler rolled back or swallowed an SQL error, where COMMIT would not.
        await tx.query("RELEASE inbox_handler");
      }
      await tx.query(state === "waiting" ? "ROLLBACK" : "COMMIT");
      ended = true;
      return state === "waiting" ? { reason: "waiting", error: "an earlier message of its key is parked" } : undefined;
    } catch (error) {
      const code = (error instanceof pg.DatabaseError ? error.code : undefined) ?? "";
      const reason = REFUSALS[code];
      if (state === undefined && reason) return { reason, error: String(error) };
      if (state !== "new") throw error;
      await this.pool.query("SELECT 1"); // throws if an outage is to blame
      console.warn("the handler failed on %j: %j", m.id, String(error));
      return { reason: "failed", error: String(error), free: PASSING_CODES.test(code) };
    } finally {
      tx.release(!ended); // closing the connection rolls back
    }
  }

  private async query<Row extends pg.QueryResultRow>(sql: string, values: unknown[]): Promise<Row[]> {
    return (await persist(() => this.pool.query<Row>(sql, values))).rows;
  }
}

// The message stays in hand: each return to the queue would count toward its delivery limit.
async function persist<T>(work: () => Promise<T>): Promise<T> {
  for (;;) {
    try {
      return await work();
    } catch (error) {
      console.warn("waiting for the database: %j", String(error));
      await sleep(1000);
    }
  }
}

// U+FFFD stands for any bytes that were not UTF-8, so it would make different ids equal.
function usableId({ id }: Message): string | undefined {
  return id?.trim() && !id.includes("\0") && !id.includes("\uFFFD") ? id : undefined;
}

function storable(text?: string): string | undefined {
  return text?.replaceAll("\0", "\\x00");
}

function encodeHeader(value: Buffer): unknown {
  return isUtf8(value) && !value.includes(0) ? value.toString() : { base64: value.toString("base64") };
}

function decodeHeader(value: unknown): Buffer {
  if (value instanceof Object && "base64" in value) return Buffer.from(String(value.base64), "base64");
  return Buffer.from(typeof value === "string" ? value : JSON.stringify(value));
}

function fromRow(row: ParkedRow): Message {
  return {
    id: row.claim_id,
    topic: row.topic ?? undefined,
    key: row.key ?? undefined,
    type: row.type ?? undefined,
    contentType: row.content_type ?? undefined,
    headers: new Map(Object.entries(row.headers ?? {}).map(([name, value]) => [name, decodeHeader(value)])),
    body: row.body ?? Buffer.alloc(0),
  };
}
