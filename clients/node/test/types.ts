// Compiled and never run: each handler's tx has its library's type.
import { drizzle } from "drizzle-orm/node-postgres";
import knex from "knex";
import { enqueue, Worker } from "outbox-relay";
import pg from "pg";
import { PrismaClient } from "./generated/client.js";

new Worker(new pg.Pool(), "a", (tx, m) => tx.query("SELECT $1", [m.id]).then(() => enqueue(tx, "t", m.json())));
new Worker(knex({}), "a", (tx) => tx("effects").where({ n: 1 }));
new Worker(drizzle(""), "a", (tx) => tx.rollback());
new Worker(new PrismaClient(), "a", (tx) => tx.effects.count());
// @ts-expect-error A typed tx has no such method.
new Worker(new pg.Pool(), "a", (tx) => tx.misspelt());
// @ts-expect-error Nor has this one.
new Worker(new PrismaClient(), "a", (tx) => tx.misspelt());
// @ts-expect-error Properties keep their names in SQL.
void enqueue({}, "t", "x", { properties: { replyTo: "q" } });
