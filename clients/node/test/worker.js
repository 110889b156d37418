// A worker for test/workers.
import { setTimeout as sleep } from "node:timers/promises";
import { enqueue, Worker } from "outbox-relay";
import { frameworks } from "./frameworks.js";

const { db, write, close } = frameworks[process.argv[2]](process.env.DATABASE_URL);

async function handle(tx, message) {
  await write(tx, message);
  await enqueue(tx, "done", message.id);
  const body = String(message.body);
  if (message.attempts === 1 && body === "fail") throw new Error("a passing failure");
  if ((message.attempts === 1 && body === "hang") || body === "slow") {
    console.log(body === "slow" ? "slow" : "hanging");
    await sleep(body === "slow" ? 1000 : 60_000);
  }
}

await new Worker(db, "billing", handle, { leaseMs: 2000 }).run();
await close();
