package example;

import javax.sql.DataSource;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.jdbc.datasource.DataSourceUtils;
import org.springframework.jdbc.support.JdbcTransactionManager;
import org.springframework.transaction.PlatformTransactionManager;
import org.springframework.transaction.annotation.EnableTransactionManagement;
import org.springframework.transaction.annotation.Transactional;

/** A bean whose transaction a handler's JdbcTemplate and its own {@code @Transactional} methods join. */
@EnableTransactionManagement
public class SpringTransactions implements Transactions {
    private final DataSource source;

    public SpringTransactions(DataSource source) {
        this.source = source;
    }

    // Without rollbackFor, a checked exception would commit half of the work.
    @Override
    @Transactional(rollbackFor = Exception.class)
    public <T> T run(Work<T> work) throws Exception {
        return work.run(DataSourceUtils.getConnection(source));
    }

    /** Starts a context that has only this bean. An application declares it in its own. */
    public static Transactions start(DataSource source) {
        AnnotationConfigApplicationContext context = new AnnotationConfigApplicationContext();
        context.registerBean(PlatformTransactionManager.class, () -> new JdbcTransactionManager(source));
        context.registerBean(SpringTransactions.class, source);
        context.refresh();
        return context.getBean(Transactions.class);
    }
}
