import { once, setMaxListeners } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { inspect } from "node:util";
import { connectorOf, surviveOutages, transactOn, type Database, type Transact, type TransactionOf } from "./databases.js";
import { query, type Row } from "./drivers.js";
import { handling } from "./enqueue.js";
import { PermanentError } from "./errors.js";
import { readMessage, takeSql, type Message } from "./message.js";

/** Does its work through tx, and fails by throwing. It must not commit or roll back. */
export type Handler<Tx> = (tx: Tx, message: Message) => unknown;

export interface WorkerOptions {
  /** How many messages run at once (1). Each holds a connection of the pool. */
  concurrency?: number;
  /** How long a dead worker keeps a message from the others, and a handler may leave its transaction idle (30,000). */
  leaseMs?: number;
  /** How often an idle worker looks (1,000). */
  pollMs?: number;
  /** Keep one more connection, on which `relay receive` wakes the worker (true). With Prisma it only polls. */
  listen?: boolean;
  /** Stop on SIGTERM and SIGINT (true). */
  signals?: boolean;
  /** Takes the log (console). */
  logger?: { warn(text: string): void };
}

// The timeout frees the message from a worker that hangs or is frozen inside its transaction.
const finishSql = `
  SELECT inbox.finish(?::text)::text AS won, pg_current_xact_id()::text AS id,
         set_config('idle_in_transaction_session_timeout', ?::text, true) AS timeout, inbox.forbid_commit()::text AS guard`;
const crashedSql = "SELECT reason FROM inbox.parked WHERE id = inbox.receipt_id(?::text) AND reason = 'crashed'";
const failSql = "SELECT inbox.fail(?::text, ?::text, ?::text::boolean)::text AS recorded";
const outagePauseMs = 1000;
const listenerPauseMs = 5000;

/** Rolls back the transaction of a worker that came too late. */
class LeaseLost extends Error {}

/** Runs a consumer's messages, each in a transaction that also marks it done. */
export class Worker<D extends Database> {
  readonly #db: D;
  readonly #consumer: string;
  readonly #handler: Handler<TransactionOf<D>>;
  readonly #options: Required<WorkerOptions>;
  readonly #transact: Transact;
  readonly #stopping = new AbortController();
  #woken = new AbortController();
  readonly #running = new Set<Promise<void>>();
  #turn = Promise.resolve();

  constructor(db: D, consumer: string, handler: Handler<TransactionOf<D>>, options: WorkerOptions = {}) {
    const { concurrency = 1, leaseMs = 30_000, pollMs = 1000, listen = true, signals = true, logger = console } = options;
    if (![concurrency, leaseMs, pollMs].every((n) => Number.isInteger(n) && n > 0 && n <= 86_400_000)) {
      throw new RangeError("concurrency, leaseMs and pollMs must be whole numbers from 1 to 86,400,000");
    }
    if (typeof handler !== "function") throw new TypeError("the handler must be a function");
    this.#options = { concurrency, leaseMs, pollMs, listen, signals, logger };
    this.#transact = transactOn(db, leaseMs);
    this.#db = db;
    this.#consumer = consumer;
    this.#handler = handler;
  }

  /** Works until stop or a signal. It throws if its first look fails, as with a wrong address, and later waits out any outage. */
  async run(): Promise<void> {
    const signals = this.#options.signals ? ["SIGTERM", "SIGINT"] : [];
    const stop = () => {
      for (const signal of signals) process.off(signal, stop); // so that a second acts as usual
      this.stop();
    };
    for (const signal of signals) process.on(signal, stop);
    surviveOutages(this.#db);
    try {
      await this.#step();
      await Promise.all([this.#listen(), ...Array.from({ length: this.#options.concurrency }, () => this.#loop())]);
    } finally {
      stop();
    }
  }

  /** Runs what is due now, as a test needs, and returns the number of attempts. */
  async drain(): Promise<number> {
    let attempts = 0;
    while (!this.#stopped() && (await this.#step())) attempts++;
    return attempts;
  }

  /** Lets the running handlers finish, and starts no other. */
  stop(): void {
    this.#stopping.abort();
    this.#woken.abort();
  }

  #stopped(): boolean {
    return this.#stopping.signal.aborted;
  }

  #wake(): void {
    this.#woken.abort();
    this.#woken = new AbortController();
  }

  async #loop(): Promise<void> {
    while (!this.#stopped()) {
      const woken = this.#woken.signal; // from before the look, so that nothing slips in between
      setMaxListeners(0, woken, this.#stopping.signal);
      try {
        if (!(await this.#step())) await rest(this.#options.pollMs, woken);
      } catch (error) {
        this.#warn(`waiting for the database: ${String(error)}`);
        await rest(outagePauseMs, this.#stopping.signal);
      }
    }
  }

  // The loops take in turns. A message whose last attempt died keeps its turn and runs
  // alone, or one that kills the process would use up its neighbours' attempts too.
  async #step(): Promise<boolean> {
    const previous = this.#turn;
    let passOn!: () => void;
    this.#turn = new Promise((resolve) => (passOn = resolve));
    try {
      await previous;
      if (this.#stopped()) return false;
      const row = (await this.#alone(takeSql, [this.#consumer, `${String(this.#options.leaseMs)} ms`])).at(0);
      if (!row) return false;
      const suspect = row.attempts !== "1" && (await query(this.#db, crashedSql, [row.receipt])).length > 0;
      if (suspect) await Promise.allSettled(this.#running);
      const running = this.#handle(row).finally(() => this.#running.delete(running));
      this.#running.add(running);
      if (!suspect) passOn();
      await running;
      return true;
    } finally {
      passOn();
    }
  }

  async #handle(row: Row): Promise<void> {
    const message = readMessage(row);
    const name = JSON.stringify(message.id);
    try {
      await this.#transact((tx) => this.#attempt(tx, row.receipt, message));
    } catch (error) {
      if (error instanceof LeaseLost) {
        this.#warn(`the lease on message ${name} ran out before its handler started`);
        return;
      }
      this.#warn(`message ${name} failed on attempt ${String(message.attempts)}: ${inspect(error)}`);
      const [{ recorded }] = await this.#alone(failSql, [row.receipt, storable(error), String(error instanceof PermanentError)]);
      if (recorded !== "true") this.#warn(`this worker will not try message ${name} again: it has committed, or its lease has passed on`);
    }
  }

  async #attempt(tx: object, receipt: string | null, message: Message): Promise<void> {
    const [{ won, id }] = await query(tx, finishSql, [receipt, String(this.#options.leaseMs)]);
    if (won !== "true") throw new LeaseLost();
    const current = { transactionId: id };
    try {
      await handling.run(current, async () => await this.#handler(tx as TransactionOf<D>, message));
    } finally {
      current.transactionId = null;
    }
    // What the handler wrote after the end may have committed, so no retry follows.
    const [{ same }] = await query(tx, "SELECT inbox.allow_commit()::text AS same");
    if (same !== "true") throw new PermanentError("the handler ended its transaction; it must not commit or roll back");
  }

  #alone(sql: string, values: (string | null)[]): Promise<Row[]> {
    return this.#transact(async (tx) => {
      // Under a stricter default, takes that run at once would fail each other.
      await query(tx, "SET TRANSACTION ISOLATION LEVEL READ COMMITTED");
      return query(tx, sql, values);
    });
  }

  async #listen(): Promise<void> {
    const connect = this.#options.listen && connectorOf(this.#db);
    while (connect && !this.#stopped()) {
      try {
        const connection = await connect();
        try {
          connection.on("error", () => undefined);
          connection.on("notification", ({ payload }: { payload?: string }) => {
            if (payload === this.#consumer) this.#wake();
          });
          await Promise.all([once(connection, "end", { signal: this.#stopping.signal }), connection.query("LISTEN inbox")]);
        } finally {
          await connection.end();
        }
      } catch (error) {
        if (!this.#stopped()) this.#warn(`cannot listen, so only polling for now: ${String(error)}`);
      }
      await rest(listenerPauseMs, this.#stopping.signal);
    }
  }

  #warn(text: string): void {
    this.#options.logger.warn(`outbox-relay: ${text}`);
  }
}

const rest = (ms: number, signal: AbortSignal) => sleep(ms, undefined, { signal }).catch(() => undefined);

/** ASCII fits every database encoding. */
const storable = (error: unknown) =>
  inspect(error)
    .slice(0, 8000)
    .replace(/[^\n -~]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);
