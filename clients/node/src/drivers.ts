// Runs a statement on whatever object the caller holds. Statements have ? for each
// parameter, and cast it. Only text and null pass either way, so no library's
// serialisers or type parsers have a say.
import { TransactionError } from "./errors.js";

export type Row = Record<string, string | null>;
type Values = (string | null)[];

export interface PgClient {
  query(sql: string, values?: Values): Promise<{ rows: Row[] }>;
  getTransactionStatus?(): string | null;
}
export interface Knex {
  raw(sql: string, values: Values): PromiseLike<{ rows: Row[] }>;
  isTransaction?: boolean;
  client: { acquireRawConnection(): Promise<unknown> };
}
export interface Drizzle {
  execute(statement: unknown): PromiseLike<{ rows: Row[] } | Row[]>;
  $client?: object;
}
interface Prisma {
  $queryRawUnsafe(sql: string, ...values: Values): PromiseLike<Row[]>;
}

const has = (value: unknown, method: string): boolean =>
  typeof (value as Record<string, unknown> | null | undefined)?.[method] === "function";

export const isPrisma = (db: unknown): db is Prisma => has(db, "$queryRawUnsafe");
export const isKnex = (db: unknown): db is Knex => has(db, "raw") && has(db, "queryBuilder");
export const isDrizzle = (db: unknown): db is Drizzle => has(db, "execute") && has(db, "selectDistinctOn");
export const isPg = (db: unknown): db is PgClient => has(db, "query") && has(db, "connect");
export const isPgPool = (db: unknown): boolean => isPg(db) && "totalCount" in db;

export async function query(db: object, sql: string, values: Values = []): Promise<Row[]> {
  let n = 0;
  const numbered = sql.replaceAll("?", () => `$${String(++n)}`);
  if (isPrisma(db)) return db.$queryRawUnsafe(numbered, ...values);
  if (isKnex(db)) return (await db.raw(sql, values)).rows;
  if (isDrizzle(db)) {
    const { sql: tag } = await import("drizzle-orm");
    const result = await db.execute(tag(sql.split("?") as unknown as TemplateStringsArray, ...values));
    return Array.isArray(result) ? result : result.rows;
  }
  if (isPg(db)) return (await db.query(numbered, values)).rows;
  throw new TypeError("expected the transaction or client of pg, Knex, Drizzle or Prisma");
}

export async function requireTransaction(db: object): Promise<void> {
  const refuse = (remedy: string) => {
    throw new TransactionError(`no transaction is open on this object, so the message would commit alone; ${remedy}`);
  };
  if (isPrisma(db)) {
    if (has(db, "$connect")) refuse("pass the tx of prisma.$transaction(async (tx) => …)");
  } else if (isKnex(db)) {
    if (!db.isTransaction) refuse("pass the trx of knex.transaction(async (trx) => …)");
  } else if (isDrizzle(db)) {
    if (!has(db, "rollback") && !(await hasBegun(db.$client))) refuse("pass the tx of db.transaction(async (tx) => …)");
  } else if (isPg(db) && !(await hasBegun(db))) {
    refuse("pass the client on which you ran BEGIN, and not the pool");
  }
}

async function hasBegun(client: unknown): Promise<boolean> {
  if (!isPg(client) || isPgPool(client)) return false;
  if (client.getTransactionStatus?.() === "T") return true;
  // Older versions of pg do not tell, and a BEGIN may still be queued. Outside a
  // transaction, a statement without parameters starts one at the same instant.
  const { rows } = await client.query("SELECT 1 WHERE statement_timestamp() <> transaction_timestamp()");
  return rows.length > 0;
}

export const toBase64 = (bytes: Uint8Array | string | null | undefined): string | null =>
  bytes == null ? null : Buffer.from(bytes).toString("base64");
export const fromBase64 = (text: string | null): Buffer | null => (text === null ? null : Buffer.from(text, "base64"));
