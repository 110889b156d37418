package example;

import java.lang.System.Logger.Level;
import java.sql.Connection;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.time.Duration;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;

/** Runs the messages that `relay receive` has stored, each in a transaction that also marks it done. */
public final class Inbox {
    private static final System.Logger LOG = System.getLogger(Inbox.class.getName());
    private static final long POLL_MILLIS = 200;
    private static final long OUTAGE_MILLIS = 2000;

    /** Works through tx, and fails by throwing. It must not commit or roll back. */
    public interface Handler {
        void handle(Connection tx, Message message) throws Exception;
    }

    /** Thrown by a handler, parks the message without more attempts. */
    public static final class PermanentException extends RuntimeException {
        private static final long serialVersionUID = 1;

        public PermanentException(String message) {
            super(message);
        }
    }

    private record Taken(String receipt, Message message) { }

    private final Transactions transactions;
    private final String consumer;
    private final String lease;
    private final Handler handler;
    private final CountDownLatch stopping = new CountDownLatch(1);

    /** The lease is how long a dead worker keeps a message, and a handler may leave its transaction idle. */
    public Inbox(Transactions transactions, String consumer, Duration lease, Handler handler) {
        this.transactions = transactions;
        this.consumer = consumer;
        this.lease = lease.toMillis() + "ms";
        this.handler = handler;
    }

    /** Works until the JVM shuts down, which waits for the running handler. Only the first look can throw. */
    public void run() throws Exception {
        CountDownLatch stopped = new CountDownLatch(1);
        Runtime.getRuntime().addShutdownHook(new Thread(() -> stopAndAwait(stopped)));
        try {
            step();
            for (long rest = 0; !stopping.await(rest, TimeUnit.MILLISECONDS);) {
                try {
                    rest = step() ? 0 : POLL_MILLIS;
                } catch (Exception outage) {
                    LOG.log(Level.WARNING, "waiting for the database: " + outage);
                    rest = OUTAGE_MILLIS;
                }
            }
        } finally {
            stopped.countDown();
        }
    }

    private void stopAndAwait(CountDownLatch stopped) {
        stopping.countDown();
        try {
            if (!stopped.await(1, TimeUnit.MINUTES)) {
                LOG.log(Level.WARNING, "stopping in the middle of a handler");
            }
        } catch (InterruptedException interrupted) {
            Thread.currentThread().interrupt();
        }
    }

    private boolean step() throws Exception {
        Taken taken = transactions.run(tx ->
            Sql.query(tx, Inbox::read, "SELECT * FROM inbox.take(?::text, 1, ?::interval)", consumer, lease));
        if (taken == null) {
            return false;
        }
        try {
            transactions.run(tx -> attempt(tx, taken));
        } catch (Exception failure) {
            LOG.log(Level.WARNING, "message " + taken.message().id() + " failed", failure);
            transactions.run(tx -> Sql.run(tx, "SELECT inbox.fail(?::text, ?::text, ?::boolean)",
                taken.receipt(), failure.toString().replaceAll("[^\\n -~]", "?"), failure instanceof PermanentException));
        }
        return true;
    }

    private Void attempt(Connection tx, Taken taken) throws Exception {
        if (tx.getAutoCommit()) {
            throw new IllegalStateException("no transaction is open; Spring opens one only on a call through its proxy");
        }
        String won = Sql.run(tx, """
            SELECT set_config('idle_in_transaction_session_timeout', ?::text, true), inbox.forbid_commit()
            WHERE inbox.finish(?::text)""", lease, taken.receipt());
        if (won == null) {
            throw new IllegalStateException("the lease ran out before the handler started");
        }
        handler.handle(tx, taken.message());
        if (Sql.run(tx, "SELECT 1 WHERE inbox.allow_commit()") == null) {
            throw new PermanentException("the handler ended its transaction; it must not commit or roll back");
        }
        return null;
    }

    private static Taken read(ResultSet row) throws SQLException {
        return new Taken(row.getString("receipt"), new Message(row.getString("message_id"), row.getString("topic"),
            row.getBytes("key"), row.getString("type"), row.getString("content_type"), row.getString("headers"),
            row.getBytes("body"), row.getInt("attempts"), row.getString("idempotency_key")));
    }
}
