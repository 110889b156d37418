package example;

/**
 * One attempt at a message. A null body is a tombstone. Pass idempotencyKey to outside APIs,
 * whose effects no rollback can undo.
 */
public record Message(String id, String topic, byte[] key, String type, String contentType, String headersJson,
                      byte[] body, int attempts, String idempotencyKey) { }
