package example;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import com.zaxxer.hikari.HikariDataSource;
import java.sql.Connection;
import java.sql.SQLException;
import java.time.Duration;
import java.util.Objects;
import java.util.UUID;
import javax.sql.DataSource;

/** Sends deposits, or books them in a ledger. examples/README.md shows how to run it. */
public final class Bank {
    private Bank() { }

    private record Deposit(String account, int cents) { }

    public static void main(String[] args) throws Exception {
        if (args.length == 4 && args[0].equals("send")) {
            Deposit deposit = new Deposit(args[1], Integer.parseInt(args[3]));
            System.out.println(Transactions.on(connect()).<UUID>run(tx -> send(tx, args[2], deposit)));
        } else if (args.length == 1 && args[0].matches("consume(-spring)?")) {
            Transactions transactions =
                args[0].equals("consume") ? Transactions.on(connect()) : SpringTransactions.start(connect());
            new Inbox(transactions, "ledger", Duration.ofSeconds(30), Bank::book).run();
        } else {
            System.err.println("usage: example.jar send ACCOUNT REFERENCE CENTS | consume | consume-spring");
            System.exit(2);
        }
    }

    public static DataSource connect() {
        HikariDataSource pool = new HikariDataSource();
        pool.setJdbcUrl(Objects.requireNonNull(System.getenv("JDBC_URL"), "set JDBC_URL"));
        pool.setMaximumPoolSize(2);
        pool.addDataSourceProperty("socketTimeout", "60");
        return pool;
    }

    private static UUID send(Connection tx, String reference, Deposit deposit) throws SQLException {
        Sql.run(tx, "INSERT INTO deposits VALUES (?::text, ?::text, ?::int) ON CONFLICT DO NOTHING",
            reference, deposit.account(), deposit.cents());
        return Outbox.enqueue(tx, new Outbox.Outgoing("deposits", new Gson().toJson(deposit), deposit.account(), reference));
    }

    private static void book(Connection tx, Message message) throws SQLException {
        Deposit deposit = new Gson().fromJson(new String(message.body(), UTF_8), Deposit.class);
        Sql.run(tx, "INSERT INTO ledger (account, cents, idempotency_key) VALUES (?::text, ?::int, ?::text)",
            deposit.account(), deposit.cents(), message.idempotencyKey());
    }
}
