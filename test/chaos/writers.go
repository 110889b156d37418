package main

import (
	"context"
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/wait"
	"github.com/outboxrelay/outbox-relay/test/internal/audit"
)

const (
	steadyWriters, lateWriters = 3, 2
	hotKeys, coldKeys          = 3, 5000
	// oversize is a header that fits neither RabbitMQ's frame nor the Kafka topic.
	oversize = 256 << 10
	// wrongTopic is routed nowhere.
	wrongTopic = "nowhere"

	rollBackOneIn, hangUpOneIn = 12, 100
	// Writers get no further than this many seconds ahead of the consumers, so
	// that a slow machine writes less and still ends on time.
	longestLead = 120
)

// writers write to the outbox as an application would, and keep their own log.
type writers struct {
	scenario
	db     *pgxpool.Pool
	topic  string
	schema string
	// A tenant's name starts its keys. Its ids come from dedup_keys, which count from 1 in every tenant.
	tenant    string
	dedupKeys atomic.Int64

	log                     *audit.Log
	transactions, committed atomic.Int64
	consumed                atomic.Int64 // roughly

	mu         sync.Mutex
	unsendable map[string]bool
	inDoubt    map[int64]*audit.Tx // by their number in the ledger
}

type message struct {
	id, dedupKey, topic, key, body, padding string
}

func newWriters(sc scenario, db *pgxpool.Pool, schema, topic string, log *audit.Log) *writers {
	return &writers{scenario: sc, db: db, schema: schema, topic: topic, log: log, unsendable: map[string]bool{}, inDoubt: map[int64]*audit.Tx{}}
}

func (w *writers) farAhead() bool {
	return w.onceFaults == 0 && w.committed.Load()-w.consumed.Load() > int64(longestLead*w.rate)
}

func (w *writers) write(ctx, beginning context.Context, start time.Time) {
	var group sync.WaitGroup
	for n := range steadyWriters + lateWriters {
		random := rand.New(rand.NewPCG(w.seed, uint64(100+n)))
		group.Go(func() {
			for beginning.Err() == nil {
				// The pace counts from the start, so writers catch up after an outage.
				due := start.Add(time.Duration(w.committed.Load()) * time.Second / time.Duration(w.rate))
				if n >= steadyWriters {
					w.commitLate(ctx, random, n)
				} else if early := time.Until(due); early > 0 {
					_ = wait.For(ctx, min(early, time.Second)+time.Duration(random.IntN(50))*time.Millisecond)
				} else if w.farAhead() {
					_ = wait.For(ctx, time.Second)
				} else {
					w.transact(ctx, random, w.mixture(random), 0)
				}
			}
		})
	}
	group.Wait()
}

// commitLate stays open while later seqs commit, and then at once writes the
// same keys again. A relay that has passed the first rows sends these ahead of them.
func (w *writers) commitLate(ctx context.Context, random *rand.Rand, writer int) {
	first := random.IntN(100)
	for _, open := range []time.Duration{time.Duration(200+random.IntN(2800)) * time.Millisecond, 0} {
		var messages []message
		for key := range 3 {
			messages = append(messages, w.message(random, fmt.Sprintf("late-%d-%d", writer, first+key)))
		}
		w.transact(ctx, random, messages, open)
	}
	_ = wait.For(ctx, time.Duration(random.IntN(1000))*time.Millisecond)
}

// mixture is in the order of its keys, so that their locks cannot deadlock.
func (w *writers) mixture(random *rand.Rand) []message {
	var messages []message
	for range 1 + random.IntN(32) {
		key := fmt.Sprint("cold-", random.IntN(coldKeys))
		if roll := random.IntN(100); roll < 10 {
			key = fmt.Sprint("hot-", random.IntN(hotKeys))
		} else if roll < 15 {
			key = ""
		}
		if random.IntN(w.unsendableOneIn) == 0 {
			messages = append(messages, w.spoil(random, w.message(random, key)))
		}
		for range 1 + random.IntN(3) {
			messages = append(messages, w.message(random, key))
		}
	}
	slices.SortStableFunc(messages, func(a, b message) int { return strings.Compare(a.key, b.key) })
	return messages
}

func (w *writers) message(random *rand.Rand, key string) message {
	m := message{topic: w.topic, key: key, body: noise(random, 32+random.IntN(256))}
	if w.tenant == "" {
		m.id = uuid.Must(uuid.NewV7()).String()
		return m
	}
	if m.dedupKey = fmt.Sprint(w.dedupKeys.Add(1)); key != "" {
		m.key = w.tenant + "/" + key
	}
	return m
}

func (w *writers) spoil(random *rand.Rand, m message) message {
	if random.IntN(2) == 0 {
		m.topic = wrongTopic
	} else {
		m.padding = noise(random, oversize)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unsendable[m.id] = true
	return m
}

func noise(random *rand.Rand, size int) string {
	raw := make([]byte, size/2)
	for i := range raw {
		raw[i] = byte(random.Uint32())
	}
	return hex.EncodeToString(raw)
}

const createLedger = `CREATE TABLE IF NOT EXISTS ledger (number bigint PRIMARY KEY)`

const writeSQL = `
	WITH entry AS (INSERT INTO ledger VALUES ($1))
	SELECT array_agg(%s.enqueue(topic, body, id => nullif(id, '')::uuid, dedup_key => nullif(dedup_key, ''),
	                            key => nullif(key, ''), lock_key => key <> '',
	                            headers => CASE WHEN padding <> '' THEN jsonb_build_object('padding', padding) END)::text)
	FROM unnest($2::text[], $3::text[], $4::text[], $5::text[], $6::text[], $7::text[]) AS m (id, dedup_key, topic, key, body, padding)`

func (w *writers) transact(ctx context.Context, random *rand.Rand, messages []message, open time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	tx, err := w.db.Begin(ctx)
	if err != nil {
		_ = wait.For(ctx, 200*time.Millisecond)
		return
	}
	defer func() { _ = tx.Rollback(ctx) }()

	var ids, dedupKeys, given, topics, keys, bodies, paddings []string
	for _, m := range messages {
		ids, topics, keys = append(ids, m.id), append(topics, m.topic), append(keys, m.key)
		dedupKeys, bodies, paddings = append(dedupKeys, m.dedupKey), append(bodies, m.body), append(paddings, m.padding)
	}
	number := w.transactions.Add(1)
	err = tx.QueryRow(ctx, fmt.Sprintf(writeSQL, w.schema), number, ids, dedupKeys, topics, keys, bodies, paddings).Scan(&given)
	if w.tenant != "" {
		ids = given // none after an error
	}

	// The keys are locked now, so the log's order is the order of the commits.
	record := w.log.Begin()
	for i, id := range ids {
		record.Add(id, keys[i], []byte(bodies[i]))
	}
	_ = wait.For(ctx, open)
	if err != nil || random.IntN(rollBackOneIn) == 0 {
		record.End(audit.RolledBack)
		return
	}
	patience := time.Minute
	if random.IntN(hangUpOneIn) == 0 {
		patience = time.Duration(random.IntN(500)) * time.Microsecond
	}
	commit, cancelCommit := context.WithTimeout(ctx, patience)
	defer cancelCommit()
	if tx.Commit(commit) != nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.inDoubt[number] = record
		return
	}
	record.End(audit.Committed)
	w.committed.Add(int64(len(messages)))
}

// settleDoubts asks the writers' own table, and not the outbox, what became of
// the commits that got no answer. It returns how many of them took effect.
func (w *writers) settleDoubts(ctx context.Context) (committed int, err error) {
	for number, record := range w.inDoubt {
		var found bool
		if err := w.db.QueryRow(ctx, `SELECT EXISTS (SELECT FROM ledger WHERE number = $1)`, number).Scan(&found); err != nil {
			return 0, err
		}
		record.End(audit.RolledBack)
		if found {
			record.End(audit.Committed)
			committed++
		}
	}
	return committed, nil
}
