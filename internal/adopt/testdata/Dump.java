import java.time.Duration;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.StringJoiner;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Prints every record of a cluster as a line of JSON, with bytes in Base64. */
public class Dump {
    public static void main(String[] args) {
        Map<String, Object> settings = Map.of("bootstrap.servers", args[0]);
        try (var kafka = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            List<TopicPartition> partitions = kafka.listTopics().values().stream().flatMap(List::stream)
                .filter(p -> !p.topic().startsWith("__")).map(p -> new TopicPartition(p.topic(), p.partition())).toList();
            kafka.assign(partitions);
            kafka.seekToBeginning(partitions);
            var ends = kafka.endOffsets(partitions);
            while (partitions.stream().anyMatch(p -> kafka.position(p) < ends.get(p))) {
                for (var record : kafka.poll(Duration.ofSeconds(1))) {
                    var headers = new StringJoiner(",", "{", "}");
                    record.headers().forEach(h -> headers.add("\"" + h.key() + "\":" + json(h.value())));
                    System.out.printf("{\"Topic\":\"%s\",\"Partition\":%d,\"Key\":%s,\"Value\":%s,\"Headers\":%s}%n",
                        record.topic(), record.partition(), json(record.key()), json(record.value()), headers);
                }
            }
        }
    }

    private static String json(byte[] bytes) {
        return bytes == null ? "null" : '"' + Base64.getEncoder().encodeToString(bytes) + '"';
    }
}
