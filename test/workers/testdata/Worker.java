import static java.nio.charset.StandardCharsets.UTF_8;

import example.Bank;
import example.Inbox;
import example.Outbox;
import example.SpringTransactions;
import example.Transactions;
import java.time.Duration;
import javax.sql.DataSource;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.jdbc.datasource.SingleConnectionDataSource;

public class Worker {
    public static void main(String[] args) throws Exception {
        DataSource source = Bank.connect();
        boolean spring = args[0].equals("spring");
        Transactions transactions = spring ? SpringTransactions.start(source) : Transactions.on(source);
        new Inbox(transactions, "billing", Duration.ofSeconds(2), (tx, message) -> {
            new JdbcTemplate(spring ? source : new SingleConnectionDataSource(tx, true))
                .update("INSERT INTO effects (message_id, key) VALUES (?, ?)", message.id(), new String(message.key(), UTF_8));
            Outbox.enqueue(tx, new Outbox.Outgoing("done", message.id(), null, null));
            String body = new String(message.body(), UTF_8);
            if (message.attempts() == 1 && body.equals("fail")) {
                throw new Exception("a passing failure");
            } else if (message.attempts() == 1 && body.equals("hang") || body.equals("slow")) {
                System.out.println(body.equals("slow") ? "slow" : "hanging");
                Thread.sleep(body.equals("slow") ? 1000 : 60_000);
            }
        }).run();
    }
}
