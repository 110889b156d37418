package example;

import static example.Message.storable;

import com.google.gson.Gson;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.Map;
import java.util.Objects;
import java.util.logging.Logger;
import java.util.regex.Pattern;

/** Gives each message one effect in the database, on JDBC. For one thread. */
public final class Inbox {
    private static final int MAX_ATTEMPTS = 5;
    // Failures that look like the database's cost no attempt, but a handler can cause them every time.
    private static final int MAX_FREE_FAILURES = 20;
    private static final Logger LOG = Logger.getLogger(Inbox.class.getName());

    private static final Map<String, String> REFUSALS = Map.of(
        "IB001", "no_id", "IB002", "conflict", "IB003", "too_old",
        "22007", "corrupt", "22008", "corrupt", "22009", "corrupt"); // no such time
    // Connection, serialization or deadlock, resources, shutdown, read-only.
    private static final Pattern PASSING_CODES = Pattern.compile("08|40|53|57P|25006");
    private static final Pattern RFC_3339 =
        Pattern.compile("\\d{4}-\\d\\d-\\d\\dT\\d\\d:\\d\\d:\\d\\d(\\.\\d{1,9})?(Z|[+-]\\d\\d:\\d\\d)");

    // The timeouts keep a stuck consumer from holding a claim that a rival waits for.
    private static final String LIMIT =
        "SET LOCAL statement_timeout = '30s'; SET LOCAL idle_in_transaction_session_timeout = '30s'";
    private static final String CLAIM = """
        SELECT CASE WHEN NOT inbox.claim(?::text, ?::text, ?::text, ?::text::timestamptz) THEN 'duplicate'
                    WHEN inbox.is_blocked(?::text, nullif(?::bytea, '')) THEN 'waiting' ELSE 'new' END""";
    private static final String PARK = """
        SELECT inbox.park(?::text, ?::text, ?::text, ?::text, ?::bytea, nullif(?::bytea, ''),
                          ?::text, ?::jsonb, ?::text, ?::text, ?::int)""";
    private static final String LEASE =
        "SELECT * FROM inbox.lease_parked(?::text, interval '1 minute', true, ?::bigint)";
    private static final String REPARK = "SELECT inbox.repark(?::bigint, ?::text, ?::text, ?::int)";
    private static final String UNPARK = "SELECT 1 WHERE inbox.unpark(?::bigint)";

    /** Works through tx, and must not commit or roll back; to fail, it throws. The key is for outside APIs. */
    public interface Handler {
        void handle(Connection tx, Message message, String idempotencyKey) throws Exception;
    }

    private interface Work<T> {
        T run() throws SQLException, InterruptedException;
    }

    private record Refusal(String reason, String error, int attempts, boolean free) {
        Refusal(String reason, String error, int attempts) {
            this(reason, error, attempts, false);
        }
    }

    private record Parked(long id, Message message) { }

    private final String jdbcUrl;
    private final String consumer;
    private final Handler handler;
    private Connection connection;

    public Inbox(String jdbcUrl, String consumer, Handler handler) {
        this.jdbcUrl = jdbcUrl;
        this.consumer = consumer;
        this.handler = handler;
    }

    /** Returns once the message has had its effect or is parked. Only then commit its offset. */
    public void process(Message m) throws InterruptedException {
        String claimedHash = m.header("outbox-sha256");
        String written = m.header(m.headers().containsKey("outbox-due-at") ? "outbox-due-at" : "outbox-created-at");
        Refusal refusal;
        if (claimedHash != null && !claimedHash.strip().equalsIgnoreCase(m.digest())) {
            refusal = new Refusal("corrupt", "the body does not match the header outbox-sha256", 0);
        } else if (written != null && !RFC_3339.matcher(written.strip()).matches()) {
            refusal = new Refusal("corrupt", "outbox-due-at or outbox-created-at is not an RFC 3339 time", 0);
        } else {
            refusal = settle(m, written, null);
        }
        if (refusal != null) {
            run(PARK, consumer, refusal.reason(), storable(refusal.error()), m.usableId(), m.body(), m.key(),
                storable(m.topic()), m.headersJson(), storable(m.type()), storable(m.contentType()),
                refusal.attempts());
            warn("parked, as " + refusal.reason(), m.id());
        }
    }

    /** Runs the parked messages that may run, and deletes a batch of old claims. Call it every second or so. */
    public void upkeep() throws InterruptedException {
        for (Parked parked = lease(0); parked != null; parked = lease(parked.id())) {
            // Its age and digest passed when it came, or an operator has overruled them.
            Refusal again = settle(parked.message(), null, parked.id());
            if (again != null) {
                run(REPARK, parked.id(), again.reason(), storable(again.error()), again.attempts());
                warn("parked again, as " + again.reason(), parked.message().id());
            }
        }
        run("SELECT inbox.expire()");
    }

    private Parked lease(long after) throws InterruptedException {
        return persist(() ->
            Sql.query(connect(), row -> new Parked(row.getLong("id"), Message.fromParked(row)), LEASE, consumer, after));
    }

    private Refusal settle(Message m, String written, Long parkedId) throws InterruptedException {
        int attempts = 0;
        int free = 0;
        while (true) {
            Refusal refusal = persist(() -> attempt(m, written, parkedId));
            if (refusal == null || !refusal.reason().equals("failed")) {
                return refusal;
            } else if (refusal.free() && free < MAX_FREE_FAILURES) {
                Thread.sleep((long) (Math.min(10L << ++free, 500) * (1 - Math.random() / 2)));
                continue;
            } else if (++attempts == MAX_ATTEMPTS) {
                return new Refusal("failed", refusal.error(), attempts);
            }
            Thread.sleep(100L << attempts);
        }
    }

    /** Claims and handles in one transaction. What it throws is not the message's fault. */
    private Refusal attempt(Message m, String written, Long parkedId) throws SQLException, InterruptedException {
        Connection tx = connect();
        String state = null;
        try {
            tx.setAutoCommit(false);
            Sql.run(tx, LIMIT);
            byte[] orderKey = parkedId == null ? m.key() : null;
            String claimed = Sql.run(tx, CLAIM, consumer, m.usableId(), m.digest(), written, consumer, orderKey);
            if (parkedId != null && Sql.run(tx, UNPARK, parkedId) == null) { // discarded since it was leased
                disconnect();
                return null;
            }
            state = claimed;
            if (state.equals("new")) {
                Sql.run(tx, "SAVEPOINT inbox_handler");
                handler.handle(tx, m, Hashes.idempotencyKey(consumer, m.id()));
                // This fails if the handler rolled back or swallowed an SQL error, where COMMIT would not.
                Sql.run(tx, "RELEASE inbox_handler");
            }
            if (state.equals("waiting")) {
                tx.rollback();
            } else {
                tx.commit();
            }
            tx.setAutoCommit(true);
            return state.equals("waiting") ? new Refusal("waiting", "an earlier message of its key is parked", 0) : null;
        } catch (Exception e) {
            disconnect(); // rolls back
            if (e instanceof InterruptedException interrupted) {
                throw interrupted;
            }
            String code = e instanceof SQLException sql ? Objects.toString(sql.getSQLState(), "") : "";
            if (state == null && REFUSALS.containsKey(code)) {
                return new Refusal(REFUSALS.get(code), e.getMessage(), 0);
            } else if (!"new".equals(state)) {
                throw new SQLException(e);
            }
            Sql.run(connect(), "SELECT 1"); // throws if an outage is to blame
            warn("the handler failed", m.id() + ": " + e);
            return new Refusal("failed", e.toString(), 0, PASSING_CODES.matcher(code).lookingAt());
        }
    }

    private void run(String sql, Object... values) throws InterruptedException {
        persist(() -> Sql.run(connect(), sql, values));
    }

    private <T> T persist(Work<T> work) throws InterruptedException {
        while (true) {
            try {
                return work.run();
            } catch (SQLException e) {
                warn("waiting for the database", e.getMessage());
                disconnect();
                Thread.sleep(1000);
            }
        }
    }

    private Connection connect() throws SQLException {
        if (connection == null) {
            connection = Sql.connect(jdbcUrl);
        }
        return connection;
    }

    private void disconnect() {
        try {
            if (connection != null) {
                connection.close();
            }
        } catch (SQLException e) {
            warn("closing the connection failed", e.getMessage());
        }
        connection = null;
    }

    private static void warn(String what, String detail) {
        LOG.warning(what + ": " + new Gson().toJson(detail));
    }
}
