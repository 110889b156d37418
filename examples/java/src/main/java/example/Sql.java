package example;

import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.Map;
import java.util.Properties;

/** Connects, and runs one statement with parameters. */
final class Sql {
    private Sql() { }

    interface RowReader<T> {
        T read(ResultSet row) throws SQLException;
    }

    static Connection connect(String jdbcUrl) throws SQLException {
        Properties seconds = new Properties();
        seconds.putAll(Map.of("loginTimeout", "10", "socketTimeout", "60"));
        // Asked apart, because DriverManager.getConnection puts the URL, password and all, into its error.
        return DriverManager.getDriver(jdbcUrl).connect(jdbcUrl, seconds);
    }

    /** Returns what the reader makes of the first row, or null if there is none. */
    static <T> T query(Connection db, RowReader<T> reader, String sql, Object... values) throws SQLException {
        try (PreparedStatement statement = db.prepareStatement(sql)) {
            for (int i = 0; i < values.length; i++) {
                statement.setObject(i + 1, values[i]);
            }
            boolean hasRow = statement.execute() && statement.getResultSet().next();
            return hasRow ? reader.read(statement.getResultSet()) : null;
        }
    }

    /** Returns the first value as text, or null if there is none. */
    static String run(Connection db, String sql, Object... values) throws SQLException {
        return query(db, row -> row.getString(1), sql, values);
    }
}
