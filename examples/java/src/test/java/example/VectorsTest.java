package example;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;

import com.google.gson.Gson;
import com.google.gson.JsonObject;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HexFormat;
import java.util.List;
import org.junit.Test;

public class VectorsTest {
    private record Vector(List<String> input, String want) { }

    private interface Computation {
        String of(List<String> input) throws IOException;
    }

    private static void check(String group, Computation computation) throws IOException {
        JsonObject file = new Gson().fromJson(Files.readString(Path.of("../vectors.json")), JsonObject.class);
        List<Vector> vectors = List.of(new Gson().fromJson(file.get(group), Vector[].class));
        assertFalse(vectors.isEmpty());
        for (Vector vector : vectors) {
            assertEquals(vector.input().toString(), vector.want(), computation.of(vector.input()));
        }
    }

    @Test
    public void derivedIds() throws IOException {
        check("derived_ids", input -> Outbox.deriveId(input.get(0), input.get(1)).toString());
    }

    @Test
    public void idempotencyKeys() throws IOException {
        check("idempotency_keys", input -> Hashes.idempotencyKey(input.get(0), input.get(1)));
    }

    @Test
    public void bodyHashes() throws IOException {
        check("body_hashes", input -> Hashes.bodyHash(HexFormat.of().parseHex(input.get(0))));
    }

    @Test
    public void jsonHashes() throws IOException {
        check("json_hashes", input -> Hashes.jsonHash(input.get(0).getBytes(UTF_8)));
    }
}
