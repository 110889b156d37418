package main

import (
	"context"
	"crypto/rand"
	"fmt"
)

const nameTransactions = "transactions"

// transactional has a new prefix each time, since each trial's database is a copy.
func transactional() []string {
	return []string{"RELAY_KAFKA_TRANSACTIONS=true", "RELAY_KAFKA_TRANSACTIONAL_ID=" + rand.Text()}
}

// committed counts what a consumer has read, because offsets also count markers and open transactions.
type committed struct {
	broker
	ledger *ledger
	total  int
}

func (c committed) count(context.Context) (int, error) {
	missing, fault := c.ledger.missing(nil)
	return c.total - missing, fault
}

func transactionalDrains(w workload) scenario {
	consumed := contender{nameTransactions, func(ctx context.Context, t *trial) error {
		template, err := t.template(ctx, w)
		if err == nil {
			err = t.copyDatabase(ctx, template)
		}
		if err != nil {
			return err
		}
		t.ledger.expect(w)
		t.broker = committed{t.broker, &t.ledger, w.count}
		t.listen()
		return t.drainWithRelays(ctx, w.count, 1, transactional()...)
	}}
	return scenario{
		name: "kafka-transactions-drain", broker: onKafka, headline: rate,
		about:      w.String() + ". With transactions it is timed by a consumer, which shares the cores",
		contenders: []contender{relayDrain(nameNormal, w, 1), consumed},
	}
}

func transactionalLive(name string, count, perSecond int) scenario {
	return scenario{
		name: "kafka-transactions-" + name, broker: onKafka, headline: p99,
		about: fmt.Sprintf("From commit to a committed read, for %s messages at %s a second", comma(count), comma(perSecond)),
		contenders: []contender{
			relayLive(nameNormal, messages(count), perSecond, 1),
			{nameTransactions, func(ctx context.Context, t *trial) error {
				return relayLive(nameTransactions, messages(count), perSecond, 1, transactional()...).run(ctx, t)
			}},
		},
	}
}
