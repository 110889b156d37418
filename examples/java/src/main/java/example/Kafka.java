package example;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.logging.Logger;
import org.apache.kafka.clients.consumer.CommitFailedException;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.RebalanceInProgressException;
import org.apache.kafka.common.errors.RetriableException;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Feeds an Inbox from a Kafka topic, on kafka-clients. */
public final class Kafka {
    private static final Logger LOG = Logger.getLogger(Kafka.class.getName());
    private static final Duration SECOND = Duration.ofSeconds(1);

    private Kafka() { }

    /** Runs until the process ends, which is safe at any moment. Settings need bootstrap.servers and group.id. */
    public static void consume(Map<String, Object> settings, String topic, Inbox inbox) throws InterruptedException {
        Map<String, Object> safe = new HashMap<>(settings);
        safe.putAll(Map.of("enable.auto.commit", false, "auto.offset.reset", "earliest",
            "isolation.level", "read_committed", "max.poll.records", 1));
        try (var kafka = new KafkaConsumer<>(safe, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            kafka.subscribe(List.of(topic));
            long lastUpkeep = System.nanoTime();
            while (true) {
                for (ConsumerRecord<byte[], byte[]> record : kafka.poll(SECOND)) {
                    inbox.process(toMessage(record));
                    commit(kafka, record);
                }
                if (System.nanoTime() - lastUpkeep >= SECOND.toNanos()) {
                    inbox.upkeep();
                    lastUpkeep = System.nanoTime();
                }
            }
        }
    }

    private static void commit(KafkaConsumer<?, ?> kafka, ConsumerRecord<?, ?> record) {
        try {
            kafka.commitSync(Map.of(new TopicPartition(record.topic(), record.partition()),
                new OffsetAndMetadata(record.offset() + 1, record.leaderEpoch(), "")));
        } catch (CommitFailedException | RebalanceInProgressException | RetriableException e) {
            LOG.warning("the offset was not committed, so the record may come again as a duplicate: " + e);
        }
    }

    private static Message toMessage(ConsumerRecord<byte[], byte[]> record) {
        Map<String, byte[]> headers = new HashMap<>();
        for (Header header : record.headers()) {
            if (header.value() != null) {
                headers.put(header.key(), header.value());
            }
        }
        return new Message(text(headers.get("id")), record.topic(), record.key(), text(headers.get("type")),
            text(headers.get("content-type")), headers, record.value());
    }

    private static String text(byte[] value) {
        return value == null ? null : new String(value, UTF_8);
    }
}
