package example;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.Map;
import java.util.Objects;
import java.util.UUID;

/** Sends deposits, or books them in a ledger. examples/README.md shows how to run it. */
public final class Bank {
    private Bank() { }

    private record Deposit(String account, int cents) { }

    public static void main(String[] args) throws SQLException, InterruptedException {
        if (args.length == 4 && args[0].equals("send")) {
            System.out.println(send(args[2], new Deposit(args[1], Integer.parseInt(args[3]))));
        } else if (args.length == 1 && args[0].equals("consume")) {
            Map<String, Object> settings =
                Map.of("bootstrap.servers", setting("KAFKA_BROKERS"), "group.id", "ledger", "session.timeout.ms", 10_000);
            Kafka.consume(settings, "deposits", new Inbox(setting("JDBC_URL"), "ledger", Bank::book));
        } else {
            System.err.println("usage: example.jar send ACCOUNT REFERENCE CENTS | consume");
            System.exit(2);
        }
    }

    private static UUID send(String reference, Deposit deposit) throws SQLException {
        try (Connection tx = Sql.connect(setting("JDBC_URL"))) {
            tx.setAutoCommit(false);
            Sql.run(tx, "INSERT INTO deposits VALUES (?::text, ?::text, ?::int) ON CONFLICT DO NOTHING",
                reference, deposit.account(), deposit.cents());
            String payload = new Gson().toJson(deposit);
            UUID id = Outbox.enqueue(tx, new Outbox.Outgoing("deposits", payload, deposit.account(), reference));
            tx.commit();
            return id;
        }
    }

    private static void book(Connection tx, Message message, String idempotencyKey) throws SQLException {
        Deposit deposit = new Gson().fromJson(new String(message.body(), UTF_8), Deposit.class);
        Sql.run(tx, "INSERT INTO ledger (account, cents, idempotency_key) VALUES (?::text, ?::int, ?::text)",
            deposit.account(), deposit.cents(), idempotencyKey);
    }

    private static String setting(String name) {
        return Objects.requireNonNull(System.getenv(name), "set " + name);
    }
}
