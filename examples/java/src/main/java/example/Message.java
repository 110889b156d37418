package example;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import com.google.gson.JsonElement;
import com.google.gson.JsonParser;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.Base64;
import java.util.HashMap;
import java.util.Map;
import java.util.Objects;

/** One delivery. Any part but the headers may be null; a null body is a tombstone. */
public record Message(String id, String topic, byte[] key, String type, String contentType,
                      Map<String, byte[]> headers, byte[] body) {

    /** Returns a header as text, or null. */
    public String header(String name) {
        return headers.containsKey(name) ? new String(headers.get(name), UTF_8) : null;
    }

    String usableId() {
        return id != null && !id.isBlank() && isText(id) ? id : null;
    }

    String digest() {
        return Hashes.bodyHash(Objects.requireNonNullElse(body, new byte[0]));
    }

    /** The headers as inbox.parked holds them. */
    String headersJson() {
        Map<String, Object> values = new HashMap<>();
        headers.forEach((name, value) -> values.put(storable(name),
            isText(header(name)) ? header(name) : Map.of("base64", Base64.getEncoder().encodeToString(value))));
        return new Gson().toJson(values);
    }

    static Message fromParked(ResultSet row) throws SQLException {
        Map<String, byte[]> headers = new HashMap<>();
        JsonParser.parseString(Objects.requireNonNullElse(row.getString("headers"), "{}")).getAsJsonObject().asMap()
            .forEach((name, value) -> headers.put(name, decodeHeader(value)));
        return new Message(row.getString("claim_id"), row.getString("topic"), row.getBytes("key"),
            row.getString("type"), row.getString("content_type"), headers, row.getBytes("body"));
    }

    static String storable(String text) {
        return text == null ? null : text.replace("\0", "\\x00");
    }

    private static byte[] decodeHeader(JsonElement value) {
        if (value.isJsonObject() && value.getAsJsonObject().has("base64")) {
            return Base64.getMimeDecoder().decode(value.getAsJsonObject().get("base64").getAsString());
        }
        return (value.isJsonPrimitive() ? value.getAsString() : value.toString()).getBytes(UTF_8);
    }

    // U+FFFD stands for any bytes that were not UTF-8, so it would make different values equal.
    private static boolean isText(String text) {
        return text.indexOf(0) < 0 && text.indexOf(0xFFFD) < 0;
    }
}
