import { Inbox } from "../../../examples/typescript/dist/inbox.js";

const inbox = new Inbox(process.env.DATABASE_URL, "typescript", (tx) => tx.query("SELECT work()"));
await inbox.process({ id: "order-17", headers: new Map(), body: Buffer.alloc(0) });
process.exit();
