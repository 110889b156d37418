import example.Inbox;
import example.Message;
import java.util.Map;

class Work {
    public static void main(String[] args) throws InterruptedException {
        new Inbox(System.getenv("JDBC_URL"), "java", (tx, message, key) -> tx.createStatement().execute("SELECT work()"))
            .process(new Message("order-17", null, null, null, null, Map.of(), null));
    }
}
