// Each library as its users hold it.
import { PrismaPg } from "@prisma/adapter-pg";
import { drizzle } from "drizzle-orm/node-postgres";
import { pgTable, text } from "drizzle-orm/pg-core";
import knex from "knex";
import pg from "pg";
import { PrismaClient } from "./generated/client.js";

const effects = pgTable("effects", { id: text("message_id"), key: text("key") });

export const frameworks = {
  pg(url) {
    const db = new pg.Pool({ connectionString: url });
    return {
      db,
      write: (tx, m) => tx.query("INSERT INTO effects (message_id, key) VALUES ($1, $2)", [m.id, String(m.key)]),
      raw: (tx, sql) => tx.query(sql),
      close: () => db.end(),
      async transaction(work) {
        const client = await db.connect();
        try {
          await client.query("BEGIN");
          await work(client);
          await client.query("COMMIT");
        } finally {
          client.release(true);
        }
      },
    };
  },
  knex(url) {
    const db = knex({ client: "pg", connection: url, pool: { min: 0 } });
    return {
      db,
      write: (tx, m) => tx("effects").insert({ message_id: m.id, key: String(m.key) }),
      raw: (tx, sql) => tx.raw(sql),
      close: () => db.destroy(),
      transaction: (work) => db.transaction(work),
    };
  },
  drizzle(url) {
    const db = drizzle(url);
    return {
      db,
      write: (tx, m) => tx.insert(effects).values({ id: m.id, key: String(m.key) }),
      raw: (tx, sql) => tx.execute(sql),
      close: () => db.$client.end(),
      transaction: (work) => db.transaction(work),
    };
  },
  prisma(url) {
    const db = new PrismaClient({ adapter: new PrismaPg({ connectionString: url }) });
    return {
      db,
      write: (tx, m) => tx.effects.create({ data: { message_id: m.id, key: String(m.key) } }),
      raw: (tx, sql) => tx.$executeRawUnsafe(sql),
      close: () => db.$disconnect(),
      transaction: (work) => db.$transaction(work, { timeout: 60_000, maxWait: 60_000 }),
    };
  },
};
