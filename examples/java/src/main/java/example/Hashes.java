package example;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.HexFormat;
import org.erdtman.jcs.JsonCanonicalizer;

/** Digests that come out the same in every language. */
public final class Hashes {
    private Hashes() { }

    public static String bodyHash(byte[] body) {
        return HexFormat.of().formatHex(sha256(body));
    }

    /** The digest of a JSON object or array in canonical form (RFC 8785), where every number is a double. */
    public static String jsonHash(byte[] body) throws IOException {
        return bodyHash(new JsonCanonicalizer(body).getEncodedUTF8());
    }

    public static String idempotencyKey(String consumer, String messageId) {
        return bodyHash((consumer + '\0' + messageId).getBytes(UTF_8));
    }

    static byte[] sha256(byte[] data) {
        try {
            return MessageDigest.getInstance("SHA-256").digest(data);
        } catch (NoSuchAlgorithmException e) {
            throw new IllegalStateException("every Java platform has SHA-256", e);
        }
    }
}
