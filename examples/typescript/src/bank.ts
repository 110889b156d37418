// Sends deposits, or books them in a ledger. examples/README.md shows how to run it.
import amqp from "amqplib";
import pg from "pg";
import { type Handler, Inbox } from "./inbox.js";
import { enqueue } from "./outbox.js";
import { consume } from "./rabbitmq.js";

function setting(name: string): string {
  const value = process.env[name];
  if (!value) throw new Error(`set ${name}`);
  return value;
}

async function send(account: string, reference: string, cents: number): Promise<void> {
  const tx = new pg.Client({ connectionString: setting("DATABASE_URL"), connectionTimeoutMillis: 10_000 });
  await tx.connect();
  try {
    await tx.query("BEGIN");
    await tx.query("INSERT INTO deposits VALUES ($1::text, $2::text, $3::int) ON CONFLICT DO NOTHING", [
      reference, account, cents,
    ]);
    const payload = JSON.stringify({ account, cents });
    const id = await enqueue(tx, { topic: "deposits", payload, key: account, dedupKey: reference });
    await tx.query("COMMIT");
    console.log(id);
  } finally {
    await tx.end();
  }
}

const book: Handler = async (tx, message, idempotencyKey) => {
  const deposit = JSON.parse(message.body.toString()) as { account: string; cents: number };
  await tx.query("INSERT INTO ledger (account, cents, idempotency_key) VALUES ($1::text, $2::int, $3::text)", [
    deposit.account, deposit.cents, idempotencyKey,
  ]);
};

async function declareQueue(url: string): Promise<void> {
  const connection = await amqp.connect(url, { timeout: 10_000 });
  const channel = await connection.createChannel();
  await channel.assertExchange("outbox", "topic");
  // Without a limit of its own, RabbitMQ 4 drops a message after 20 deliveries.
  await channel.assertQueue("ledger", {
    arguments: { "x-queue-type": "quorum", "x-single-active-consumer": true, "x-delivery-limit": 1_000_000_000 },
  });
  await channel.bindQueue("ledger", "outbox", "deposits");
  await connection.close();
}

const [command, ...args] = process.argv.slice(2);
if (command === "send" && args.length === 3) {
  await send(args[0], args[1], Number(args[2]));
} else if (command === "consume" && args.length === 0) {
  await declareQueue(setting("RABBITMQ_URL"));
  await consume(setting("RABBITMQ_URL"), "ledger", new Inbox(setting("DATABASE_URL"), "ledger", book));
} else {
  console.error("usage: bank.js send ACCOUNT REFERENCE CENTS | consume");
  process.exitCode = 2;
}
