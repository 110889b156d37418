package example;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import java.nio.ByteBuffer;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.Map;
import java.util.UUID;

/** Enqueues messages in the caller's transaction, on JDBC. */
public final class Outbox {
    private static final String ENQUEUE = """
        SELECT outbox.enqueue(?::text, ?::text, key => ?::text, headers => ?::jsonb, dedup_key => ?::text,
                              lock_key => ?::boolean, destination => ?::text)""";

    private Outbox() { }

    /** A message to send. Only the topic must not be null. */
    public record Outgoing(String topic, String payload, String key, Map<String, String> headers, String dedupKey,
                           boolean lockKey, String destination) {
        public Outgoing(String topic, String payload, String key, String dedupKey) {
            this(topic, payload, key, null, dedupKey, false, null);
        }
    }

    /** Returns the message's id. It is sent if, and only if, tx commits. */
    public static UUID enqueue(Connection tx, Outgoing m) throws SQLException {
        if (tx.getAutoCommit()) {
            throw new IllegalStateException("no transaction is open on this connection, so the message would commit alone");
        }
        String headers = m.headers() == null ? null : new Gson().toJson(m.headers());
        return UUID.fromString(
            Sql.run(tx, ENQUEUE, m.topic(), m.payload(), m.key(), headers, m.dedupKey(), m.lockKey(), m.destination()));
    }

    /** The id that enqueue gives a message with this dedupKey. */
    public static UUID deriveId(String topic, String dedupKey) {
        byte[] digest = Hashes.sha256((topic + '\0' + dedupKey).getBytes(UTF_8));
        digest[6] = (byte) (digest[6] & 0x0f | 0x80);
        digest[8] = (byte) (digest[8] & 0x3f | 0x80);
        ByteBuffer halves = ByteBuffer.wrap(digest);
        return new UUID(halves.getLong(), halves.getLong());
    }
}
