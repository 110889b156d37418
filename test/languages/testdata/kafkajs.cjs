// Prints each record of a topic on one line.
const { Kafka } = require("kafkajs");

async function main(broker, topic) {
  const consumer = new Kafka({ brokers: [broker] }).consumer({ groupId: topic });
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    eachMessage: async ({ partition, message: { headers, key, value, timestamp } }) =>
      console.log(`${headers.type}: key ${key?.toString("hex")}, ${value?.length} bytes, partition ${partition}, at ${timestamp}.`),
  });
}

main(...process.argv.slice(2));
