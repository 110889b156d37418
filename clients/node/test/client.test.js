import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { createRequire } from "node:module";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { drizzle } from "drizzle-orm/node-postgres";
import { enqueue, TransactionError, Worker } from "outbox-relay";
import { clear, deliver, enqueued } from "outbox-relay/testing";
import pg from "pg";
import { frameworks } from "./frameworks.js";

const awkward = "100% %s :name::text $1 ? \\? 'größe' 注文";
const quiet = { logger: { warn() {} }, signals: false };

async function connect(database) {
  const url = Object.assign(new URL(process.env.DATABASE_URL), { pathname: database }).href;
  const client = new pg.Client(url);
  await client.connect();
  return [client, url];
}

async function setUp(t, name) {
  const database = "t" + randomUUID().replaceAll("-", "");
  const [admin] = await connect("postgres");
  await admin.query(`CREATE DATABASE ${database} TEMPLATE app`).finally(() => admin.end());
  const [own, url] = await connect(database);
  await own.query(`CREATE TABLE effects (n bigserial PRIMARY KEY, message_id text, key text);
    SELECT inbox.configure('billing', retry_min => '1 hour')`);
  const library = frameworks[name](url);
  t.after(() => Promise.all([own.end(), library.close()]));
  const column = async (text) => (await own.query({ text, rowMode: "array" })).rows.flat();
  return { ...library, own, column, drain: (handler) => new Worker(library.db, "billing", handler, quiet).drain() };
}

async function eventually(check) {
  for (const deadline = Date.now() + 60_000; !(await check()); await sleep(20)) assert.ok(Date.now() < deadline);
}

for (const name of Object.keys(frameworks)) {
  describe(name, () => {
    test("a message follows its transaction, and needs one", async (t) => {
      const { db, transaction, column } = await setUp(t, name);
      await assert.rejects(enqueue(db, "alone", "x"), TransactionError);
      const undone = transaction(async (tx) => {
        await enqueue(tx, "undone", Buffer.from([0xff]));
        assert.deepEqual((await enqueued(tx, "undone"))[0].body, Buffer.from([0xff]));
        throw new Error("roll back");
      });
      await assert.rejects(undone, /roll back/);
      const expiresAt = new Date("2999-01-01");
      await transaction(async (tx) => {
        const properties = { timestamp: new Date(0), headers: { n: 1 }, key_base64: Buffer.from([255]), app_id: 1n, priority: null };
        for (const bad of [new Map([["priority", 1]]), { headers: new Map() }, { priority: NaN }, { timestamp: new Date("") }]) {
          await assert.rejects(enqueue(tx, "t", "x", { properties: bad }), { name: "TypeError", message: /propert/ });
        }
        await enqueue(tx, awkward, [awkward], { key: awkward, headers: { a: awkward }, properties, lockKey: true, type: "t", expiresAt });
        assert.equal(await enqueue(tx, "orders.created", null, { dedupKey: "order-42" }), "94152e3b-a299-8790-b434-97999fef2788");
      });
      const [m, tombstone, ...others] = await enqueued(db);
      assert.deepEqual([m.topic, m.key, m.headers, m.type, m.json()], [awkward, awkward, { a: awkward }, "t", [awkward]]);
      assert.deepEqual(m.properties, { timestamp: "1970-01-01T00:00:00.000Z", headers: { n: 1 }, key_base64: "/w==", app_id: "1" });
      assert.deepEqual([tombstone.body, others], [null, []]);
      assert.deepEqual(await column("SELECT max(expires_at) FROM outbox.messages"), [expiresAt]);
      await clear(db);
      assert.deepEqual(await enqueued(db), []);
    });

    test("a schema's name stays a name", async (t) => {
      const { db, own, transaction } = await setUp(t, name);
      const schema = `Shop's "é" $$ $1 \\? :a outbox.x`;
      // The functions still write to a table of their first name, which this view stands in for.
      await own.query(`ALTER SCHEMA outbox RENAME TO ${own.escapeIdentifier(schema)}; CREATE SCHEMA outbox;
        CREATE VIEW outbox.messages AS TABLE ${own.escapeIdentifier(schema)}.messages;
        CREATE FUNCTION outbox.uuid_v7() RETURNS uuid RETURN gen_random_uuid()`);
      await transaction((tx) => enqueue(tx, "t", "x", { schema, key: "k" }));
      await own.query("DROP SCHEMA outbox CASCADE");
      await deliver(db, "billing", "x");
      await clear(db);
      assert.equal((await own.query("TABLE inbox.parked")).rowCount, 0);
      assert.equal((await enqueued(db, "t", { schema }))[0].key, "k");
      await clear(db, { schema });
      assert.deepEqual(await enqueued(db, "t", { schema }), []);
      await assert.rejects(enqueue(db, "t", "x", { schema: "" }), /1 to 63 bytes/);
    });

    test("a failure undoes the work and holds only its key", async (t) => {
      const { db, write, column, drain } = await setUp(t, name);
      for (const [id, key, body] of [["0", "a", '"fail"'], ["1", "a", 1], ["2", "b", 2], ["2", "b", 2], ["3", "c", "not JSON"]]) {
        await deliver(db, "billing", body, { id, key });
      }
      const attempts = await drain(async (tx, message) => {
        await write(tx, message);
        if (message.json() === "fail") throw new Error("100% broken? \0 \ud800");
      });
      assert.equal(attempts, 3);
      assert.deepEqual(await column("SELECT message_id FROM effects"), ["2"]);
      assert.deepEqual(await column("SELECT run_after IS NULL FROM inbox.parked ORDER BY id"), [false, false, true]);
      assert.match((await column("SELECT error FROM inbox.parked ORDER BY id"))[0], /^Error: 100% broken/);
    });

    test("the message is whole, and a query that the handler only returns is run", async (t) => {
      const { write, column, drain } = await setUp(t, name);
      await column(String.raw`SELECT inbox.receive('billing', 'm', '\x00ff', '\xfe', 'orders',
        '{"text": "größe", "binary": {"base64": "AP8="}, "number": 1}', 'paid', 'a/b')`);
      let m;
      await drain((tx, message) => write(tx, (m = message)));
      const binary = Buffer.from([0, 0xff]);
      assert.deepEqual([m.id, m.body, m.key, m.topic, m.type, m.contentType], ["m", binary, Buffer.from([0xfe]), "orders", "paid", "a/b"]);
      assert.deepEqual([m.headers, m.attempts], [{ text: "größe", binary, number: "1" }, 1]);
      assert.deepEqual(await column("SELECT inbox.idempotency_key('billing', message_id) FROM effects"), [m.idempotencyKey]);
    });

    test("a handler fails if it leaves its transaction", async (t) => {
      const { db, raw, transaction, column, drain } = await setUp(t, name);
      const ways = {
        "ended its transaction": (tx) => raw(tx, "ROLLBACK"),
        "its work is undone": (tx) => raw(tx, "COMMIT"),
        "is aborted": (tx) => raw(tx, "SELECT 1 / 0").catch(() => undefined),
        "another connection's": () => transaction((other) => enqueue(other, "done", "x")),
      };
      for (const id of Object.keys(ways)) await deliver(db, "billing", "x", { id });
      await drain((tx, message) => ways[message.id](tx));
      assert.deepEqual(await column("SELECT message_id FROM inbox.parked WHERE strpos(error, message_id) > 0 ORDER BY id"), Object.keys(ways));
      assert.deepEqual(await column("SELECT message_id FROM inbox.parked WHERE run_after IS NULL"), ["ended its transaction"]);
      assert.deepEqual([await enqueued(db), await column("TABLE inbox.claims")], [[], []]);
    });

    test("a worker is woken, and outlasts the loss of a handler's connection", async (t) => {
      const { db, own, write, column } = await setUp(t, name);
      await column("SELECT inbox.configure('billing', retry_min => '0')");
      const others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()";
      const handler = async (tx, message) => {
        await write(tx, message);
        if (message.attempts === 1) await column(`SELECT pg_terminate_backend(pid, 10000) ${others} AND query NOT LIKE 'LISTEN%'`);
      };
      const worker = new Worker(db, "billing", handler, { ...quiet, concurrency: 2, leaseMs: 10_000, pollMs: name === "prisma" ? 50 : 3_600_000 });
      const running = worker.run();
      try {
        const listening = `SELECT 1 ${others} AND query LIKE 'LISTEN%' AND state = 'idle'`;
        await eventually(async () => name === "prisma" || (await column(listening)).length);
        await deliver(own, "billing", "x", { id: "m" });
        await eventually(async () => (await column("SELECT pg_notify('inbox', 'billing') FROM inbox.parked")).length === 0);
      } finally {
        worker.stop();
        await running;
      }
      assert.deepEqual(await column("SELECT message_id FROM effects"), ["m"]);
    });

    test("a missing inbox ends the worker", async (t) => {
      const { db, column } = await setUp(t, name);
      await column("DROP SCHEMA inbox CASCADE");
      await assert.rejects(new Worker(db, "billing", () => undefined, quiet).run(), (error) => /does not exist/.test(error.cause?.message + error.message));
    });
  });
}

test("a client of pg needs its BEGIN, also in a version that does not tell", async (t) => {
  const { own } = await setUp(t, "pg");
  for (const status of [own.getTransactionStatus, undefined]) {
    own.getTransactionStatus = status;
    await assert.rejects(enqueue(own, "t", "x"), TransactionError);
    await own.query("BEGIN");
    await enqueue(own, "t", "x");
    await own.query("COMMIT");
  }
  assert.equal((await enqueued(own)).length, 2);
});

test("what would be lost on the way is refused", async (t) => {
  const { db, transaction } = await setUp(t, "pg");
  await transaction(async (tx) => {
    for (const [payload, options] of [[undefined], [{ a: Promise.resolve() }], [new Map()], ["x", { dedup_key: "k" }], ["x", { key: {} }]]) {
      await assert.rejects(enqueue(tx, "t", payload, options), TypeError);
    }
    await enqueue(tx, "t", "a\0b", { key: 42 });
    await enqueue(tx, "t", "");
  });
  assert.deepEqual((await enqueued(db)).map((m) => [m.key, String(m.body)]), [["42", "a\0b"], [null, ""]]);
});

test("Drizzle on one connection is refused", async (t) => {
  const { own } = await setUp(t, "pg");
  assert.throws(() => new Worker(drizzle(own), "billing", () => undefined), /on a pool/);
});

test("messages run together, but not those whose last attempt died", async (t) => {
  const { db, column } = await setUp(t, "pg");
  for (const id of ["first", "died 1", "died 2", "died 3"]) await deliver(db, "billing", "x", { id });
  await column("SELECT inbox.take('billing', 4, '1 ms')");
  for (const id of ["new 1", "new 2"]) await deliver(db, "billing", "x", { id });
  const log = [];
  const handler = async (_, { id }) => {
    log.push(`+${id}`);
    // The two new ones end only once they have met.
    await (id.startsWith("new") ? eventually(() => log.includes("+new 2")) : sleep(50));
    log.push(`-${id}`);
    if (log.length === 12) worker.stop();
  };
  const worker = new Worker(db, "billing", handler, { ...quiet, concurrency: 4 });
  await sleep(5); // for the leases to run out
  await worker.run();
  assert.equal(log.map((entry) => entry[0]).join(""), "+-+-+-+-++--");
});

test("CommonJS can require it", () => {
  assert.equal(createRequire(import.meta.url)("outbox-relay").Worker, Worker);
});
