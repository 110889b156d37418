// How a worker gets its transactions and its notifications from each library.
import type { EventEmitter } from "node:events";
import { isDrizzle, isKnex, isPg, isPgPool, isPrisma, type PgClient } from "./drivers.js";

/** A pg Pool, a Knex instance, a Drizzle database or a PrismaClient. */
export type Database = { connect: unknown } | { transaction: unknown } | { $transaction: unknown };

type Work<Tx> = (tx: Tx) => Promise<never>;

/** What a Database gives its transactions' callbacks. */
export type TransactionOf<D> = D extends { $transaction(work: Work<infer Tx>): unknown }
  ? Tx
  : D extends { transaction(work: Work<infer Tx>): unknown }
    ? Tx
    : D extends { connect(): Promise<infer Tx>; connect(callback: never): void }
      ? Tx
      : never;

type Connection = PgClient & EventEmitter & { end(): Promise<void> };
interface Pool {
  connect(): Promise<Connection & { release(destroy?: boolean): void }>;
  Client: new (options: object) => Connection & { connect(): Promise<void> };
  options: object;
}
interface Transactional {
  transaction<T>(work: (tx: object) => Promise<T>): Promise<T>;
  $transaction<T>(work: (tx: object) => Promise<T>, options: { timeout: number; maxWait: number }): Promise<T>;
}

/** Commits after work, or rolls back if that throws. */
export type Transact = <T>(work: (tx: object) => Promise<T>) => Promise<T>;

export function transactOn(db: object, leaseMs: number): Transact {
  if (isPgPool(db)) return (work) => inPgTransaction(db as Pool, work);
  // Prisma's own limit of five seconds would end a handler long before its lease.
  if (isPrisma(db)) return (work) => (db as unknown as Transactional).$transaction(work, { timeout: leaseMs, maxWait: leaseMs });
  // Its transactions would share the one connection, and commit each other's work.
  if (isDrizzle(db) && isPg(db.$client) && !isPgPool(db.$client)) throw new TypeError("expected a Drizzle database on a pool, and not on a client");
  if ((isKnex(db) && !db.isTransaction) || (isDrizzle(db) && !("rollback" in db))) {
    return (work) => (db as unknown as Transactional).transaction(work);
  }
  throw new TypeError("expected a pg Pool, a Knex instance, a Drizzle database or a PrismaClient, and not a transaction");
}

async function inPgTransaction<T>(pool: Pool, work: (tx: object) => Promise<T>): Promise<T> {
  const client = await pool.connect();
  let broken = false;
  try {
    await client.query("BEGIN");
    const result = await work(client);
    await client.query("COMMIT");
    return result;
  } catch (error) {
    await client.query("ROLLBACK").catch(() => (broken = true));
    throw error;
  } finally {
    client.release(broken);
  }
}

const ignore = () => undefined;

/**
 * pg emits "error" when the server ends a connection, which ends the process unless someone
 * listens. A worker waits out an outage, and learns of it from the statement that fails.
 */
export function surviveOutages(db: object): void {
  const pool = poolOf(db);
  if (pool && !pool.listeners("error").includes(ignore)) {
    pool.on("error", ignore).on("acquire", (client: Connection) => client.off("error", ignore).on("error", ignore));
  }
}

function poolOf(db: object): (Pool & EventEmitter) | undefined {
  const pool = isDrizzle(db) ? db.$client : db;
  return isPgPool(pool) ? (pool as Pool & EventEmitter) : undefined;
}

/** Returns how to open a connection outside the pool, where a handler cannot miss it. Prisma has no way. */
export function connectorOf(db: object): (() => Promise<Connection>) | undefined {
  if (isKnex(db)) return () => db.client.acquireRawConnection() as Promise<Connection>;
  const pool = poolOf(db);
  return (
    pool &&
    (async () => {
      const client = new pool.Client(pool.options);
      await client.connect();
      return client;
    })
  );
}
