package example;

import java.sql.Connection;
import java.sql.SQLException;
import javax.sql.DataSource;

/** How a worker gets its transactions. */
public interface Transactions {
    interface Work<T> {
        T run(Connection tx) throws Exception;
    }

    /** Commits after work, or rolls back if that throws. */
    <T> T run(Work<T> work) throws Exception;

    /** Plain JDBC. */
    static Transactions on(DataSource source) {
        return new Transactions() {
            @Override
            public <T> T run(Work<T> work) throws Exception {
                try (Connection tx = source.getConnection()) {
                    tx.setAutoCommit(false);
                    try {
                        T result = work.run(tx);
                        tx.commit();
                        return result;
                    } catch (Exception | Error failure) {
                        rollBack(tx, failure);
                        throw failure;
                    }
                }
            }
        };
    }

    private static void rollBack(Connection tx, Throwable failure) {
        try {
            tx.rollback();
        } catch (SQLException broken) {
            failure.addSuppressed(broken);
        }
    }
}
