import { Inbox } from "../../../examples/typescript/dist/inbox.js";

const inbox = new Inbox(process.env.DATABASE_URL, "typescript", (tx) => tx.query("ROLLBACK"));
await inbox.process({ id: "1", headers: new Map(), body: Buffer.alloc(0) });
process.exit();
