package example;

import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;

/** Runs one statement with parameters. */
final class Sql {
    private Sql() { }

    interface RowReader<T> {
        T read(ResultSet row) throws SQLException;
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
