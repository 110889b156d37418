import example.Inbox;
import example.Message;
import java.util.Map;

class Rollback {
    public static void main(String[] args) throws InterruptedException {
        new Inbox(System.getenv("JDBC_URL"), "java", (tx, message, idempotencyKey) -> tx.rollback())
            .process(new Message("1", null, null, null, null, Map.of(), null));
    }
}
