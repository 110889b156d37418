// Command app is a user's program. It is built against the release and against
// the checkout, so it may use only what the release has.
package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/outbox"
	"github.com/outboxrelay/outbox-relay/relay"
	"github.com/outboxrelay/outbox-relay/sinks"
)

var databaseURL = os.Getenv("RELAY_DATABASE_URL")

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	commands := map[string]func(context.Context) error{"write": write, "stream": stream, "relay": runRelays, "consume": consume}
	if err := commands[os.Args[1]](ctx); err != nil {
		log.Fatal(err)
	}
}

// write enqueues the JSON array on standard input, through database/sql.
func write(ctx context.Context) error {
	var messages []outbox.Message
	if err := json.NewDecoder(os.Stdin).Decode(&messages); err != nil {
		return err
	}
	db, err := sql.Open("pgx", databaseURL)
	if err != nil {
		return err
	}
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if _, err := outbox.EnqueueSQL(ctx, tx, messages...); err != nil {
		return err
	}
	return tx.Commit()
}

// stream commits numbered messages on one connection until it is stopped. It
// takes turns with the library and a plain INSERT.
func stream(stopped context.Context) error {
	ctx := context.WithoutCancel(stopped)
	conn, err := pgx.Connect(ctx, databaseURL)
	for n := 0; err == nil && stopped.Err() == nil; n++ {
		key, number := fmt.Sprint("key-", n%7), fmt.Sprint(n)
		err = pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) (err error) {
			if n%2 == 0 {
				_, err = outbox.Enqueue(ctx, tx, outbox.Message{Topic: "numbers", Key: key, Payload: []byte(number)})
			} else {
				_, err = tx.Exec(ctx, `INSERT INTO outbox.messages (topic, key, payload) VALUES ('numbers', $1, $2)`, key, number)
			}
			return err
		})
		time.Sleep(2 * time.Millisecond)
	}
	return err
}

// byTopic is a sink whose answer is the outcome that the topic names.
type byTopic struct{}

func (byTopic) Ready(context.Context) error { return nil }
func (byTopic) Close() error                { return nil }

func (byTopic) Publish(_ context.Context, batch []sinks.Message) (results []sinks.Result) {
	for _, m := range batch {
		result := sinks.Result{Outcome: sinks.Confirmed}
		for _, outcome := range []sinks.Outcome{sinks.Refused, sinks.Invalid, sinks.Unknown} {
			if m.Topic == outcome.String() {
				result = sinks.Result{Outcome: outcome, Err: errors.New("as the topic asks")}
			}
		}
		results = append(results, result)
	}
	return results
}

func runRelays(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, destination := range []string{"default", "once"} {
		r, err := relay.New(relay.Config{
			DatabaseURL: databaseURL, Sink: byTopic{}, Destination: destination, AtMostOnce: destination == "once",
			PollInterval: 50 * time.Millisecond, RetryMin: time.Hour, RetryMax: time.Hour,
		})
		if err != nil {
			return err
		}
		group.Go(func() error { return r.Run(ctx) })
	}
	return group.Wait()
}

// consume gives an inbox the lines of the stdout sink on standard input, and
// writes its metrics to a file. The effect is a row in public.effects. The topic
// in POISON fails; without one, it also finishes the parked messages that are due.
func consume(ctx context.Context) error {
	pool, err := pgxpool.New(ctx, databaseURL)
	if err != nil {
		return err
	}
	registry := prometheus.NewRegistry()
	in, err := inbox.New(pool, inbox.Config{Consumer: "billing", Metrics: registry}, func(ctx context.Context, tx pgx.Tx, m inbox.Message) error {
		if m.Topic == os.Getenv("POISON") {
			return inbox.ErrPermanent
		}
		_, err := tx.Exec(ctx, `INSERT INTO effects (message_id) VALUES ($1)`, m.ID)
		return err
	})
	if err != nil {
		return err
	}
	ctx, done := context.WithCancel(ctx)
	defer done()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return in.Run(ctx) })
	group.Go(func() error {
		defer done()
		for lines := json.NewDecoder(os.Stdin); lines.More(); {
			var line struct {
				inbox.Message
				Payload string
			}
			if err := lines.Decode(&line); err != nil {
				return err
			}
			line.Body, line.Redelivered = []byte(line.Payload), line.Topic != "numbers"
			if err := in.Process(ctx, line.Message); err != nil {
				return err
			}
		}
		for busy := os.Getenv("POISON") == ""; busy; time.Sleep(20 * time.Millisecond) {
			err := pool.QueryRow(ctx, `SELECT count(run_after) > 0 FROM inbox.parked`).Scan(&busy)
			if err != nil {
				return err
			}
		}
		return prometheus.WriteToTextfile(os.Args[2], registry)
	})
	return group.Wait()
}
