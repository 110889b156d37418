//go:build faults

package consumers

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// The two copies of a transfer follow each other, so RabbitMQ deals them to
// different consumers, and on Kafka they go to different topics.
func TestTransfersLeaveExactBalancesUnderRandomKills(t *testing.T) {
	t.Parallel()
	t.Run("rabbitmq", func(t *testing.T) { t.Parallel(); transferUnderKills(t, newQueue(t, nil)) })
	t.Run("kafka", func(t *testing.T) { t.Parallel(); transferUnderKills(t, newTopics(t, 2, 1)) })
}

func transferUnderKills(t *testing.T, s source) {
	const transfers, accounts, kills, seed = 20_000, 1000, 6, 1
	random := rand.New(rand.NewPCG(seed, 0))
	r := newRig(t, s)
	r.exec(fmt.Sprintf(`CREATE TABLE accounts (id int PRIMARY KEY, balance int) WITH (fillfactor = 20);
		INSERT INTO accounts SELECT generate_series(0, %d), 0`, accounts-1))

	want := make([]int, accounts)
	var messages []inbox.Message
	for i := range transfers {
		from, amount := random.IntN(accounts), 1+random.IntN(10_000)
		to := (from + 1 + random.IntN(accounts-1)) % accounts
		want[from] -= amount
		want[to] += amount
		m := inbox.Message{ID: fmt.Sprint("t", i), Key: fmt.Sprint(from), Type: "transfer", Body: fmt.Append(nil, from, to, amount)}
		messages = append(messages, m, m)
	}

	consumers := make([]*testenv.Process, 2)
	start := func(i int) {
		r.spec.Instance = fmt.Sprint("consumer", i)
		consumers[i] = r.start(nil)
	}
	for i := range consumers {
		start(i)
		r.awaitLog(consumers[i], "consuming from")
	}
	// Each kill comes at a random point of its own share of the messages.
	sent := 0
	for share := range slices.Chunk(messages, 2*(transfers/kills+1)) {
		s.publish(share...)
		r.awaitCount("inbox.claims", sent+1+random.IntN(len(share)/2))
		sent += len(share) / 2
		victim := random.IntN(len(consumers))
		require.NoError(t, consumers[victim].Kill())
		start(victim)
	}
	r.awaitCount("inbox.claims", transfers)
	r.finish()
	assert.Equal(t, want, column[int](r, `SELECT balance FROM accounts ORDER BY id`))
	assert.Equal(t, transfers, r.count("inbox.claims"))
	assert.Zero(t, r.count("inbox.parked"))
}
