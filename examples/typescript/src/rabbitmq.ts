// Feeds an Inbox from a RabbitMQ queue, on amqplib.
import { Readable } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import amqp from "amqplib";
import type { Inbox, Message } from "./inbox.js";

/** Runs until the process ends, which is safe at any moment. */
export async function consume(url: string, queue: string, inbox: Inbox): Promise<never> {
  const report = (error: unknown): void => {
    console.warn("waiting for RabbitMQ: %j", String(error));
  };
  return Promise.race([repeat(() => inbox.upkeep()), repeat(() => drain(url, queue, inbox, report).catch(report))]);
}

async function repeat(work: () => Promise<void>): Promise<never> {
  for (;;) {
    await work();
    await sleep(1000);
  }
}

async function drain(url: string, queue: string, inbox: Inbox, report: (error: unknown) => void): Promise<void> {
  const connection = await amqp.connect(url, { timeout: 10_000 });
  connection.on("error", report);
  try {
    // A null ends the stream. amqplib delivers one when the broker cancels the consumer.
    const deliveries = new Readable({ objectMode: true, read: () => undefined });
    const channel = await connection.createChannel();
    channel.on("error", report).on("close", () => deliveries.push(null));
    await channel.prefetch(1);
    await channel.consume(queue, (delivery) => deliveries.push(delivery));
    for await (const delivery of deliveries as AsyncIterable<amqp.ConsumeMessage>) {
      await inbox.process(toMessage(delivery));
      channel.ack(delivery);
    }
  } finally {
    await connection.close();
  }
}

function toMessage({ fields, properties, content }: amqp.ConsumeMessage): Message {
  const headers = new Map<string, Buffer>();
  for (const [name, value] of Object.entries<unknown>(properties.headers ?? {})) {
    if (Buffer.isBuffer(value)) {
      headers.set(name, value);
    } else if (value !== null) {
      headers.set(name, Buffer.from(typeof value === "string" ? value : JSON.stringify(value)));
    }
  }
  const { messageId: id, type, contentType } = properties as Record<"messageId" | "type" | "contentType", string | undefined>;
  return { id, topic: fields.routingKey, key: headers.get("outbox-key"), type, contentType, headers, body: content };
}
