package consumers

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"os/signal"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/kafka"
	"github.com/outboxrelay/outbox-relay/inbox/rabbitmq"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const specVariable = "INBOX_TEST_CONSUMER"

// With specVariable set, the test binary is a consumer instead.
func TestMain(m *testing.M) {
	encoded := os.Getenv(specVariable)
	if encoded == "" {
		testenv.Main(m)
		return
	}
	var s spec
	if err := json.Unmarshal([]byte(encoded), &s); err != nil {
		log.Fatal(err)
	}
	if err := s.run(); err != nil {
		log.Fatal(err)
	}
}

// action is what a consumer does on meeting a certain message.
type action string

const (
	dieAfterClaim  action = "die after the claim"
	dieAfterEffect action = "die after the effect"
	dieBeforeAck   action = "die before the ack"
	failOnce       action = "fail once"
	failAlways     action = "fail always"
	panicAlways    action = "panic"
	hang           action = "hang"
	awaitStop      action = "await the stop"
)

type script map[string]action // by message id

// spec describes one consumer.
type spec struct {
	Database    string
	Script      script
	MaxAttempts int

	URLs  []string
	Queue string

	Brokers, Topics []string
	Group           string
	Instance        string // lets a new process take a killed one's partitions at once
	Via             string // a proxy in front of the broker
}

func (s spec) consume(ctx context.Context, p inbox.Processor) error {
	if s.Queue != "" {
		return rabbitmq.Consume(ctx, rabbitmq.Config{URLs: s.URLs, Queue: s.Queue}, p)
	}
	options := []kgo.Opt{kgo.HeartbeatInterval(200 * time.Millisecond), kgo.SessionTimeout(6 * time.Second)}
	if s.Instance != "" {
		options = append(options, kgo.InstanceID(s.Instance))
	}
	if s.Via != "" {
		options = append(options, kgo.Dialer(func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, s.Via)
		}))
	}
	return kafka.Consume(ctx, kafka.Config{Brokers: s.Brokers, Topics: s.Topics, Group: s.Group, Options: options}, p)
}

func (s spec) run() error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	log.Print("started")
	pool, err := pgxpool.New(ctx, s.Database)
	if err != nil {
		return err
	}
	c := &scripted{script: s.Script, stopping: ctx.Done()}
	c.Processor, err = inbox.New(pool, inbox.Config{
		Consumer: "test", MaxAttempts: cmp.Or(s.MaxAttempts, 3), RetryMin: 50 * time.Millisecond, Timeout: 2 * patience,
	}, c.handle)
	if err != nil {
		return err
	}
	return s.consume(ctx, c)
}

type scripted struct {
	inbox.Processor
	script   script
	stopping <-chan struct{}
	failed   atomic.Bool
}

func (c *scripted) Process(ctx context.Context, m inbox.Message) error {
	err := c.Processor.Process(ctx, m)
	if err == nil && c.script[m.ID] == dieBeforeAck {
		die()
	}
	return err
}

func (c *scripted) handle(ctx context.Context, tx pgx.Tx, m inbox.Message) error {
	if m.Type == "transfer" {
		return applyTransfer(ctx, tx, m)
	}
	todo := c.script[m.ID]
	if todo != "" {
		log.Printf("about to %s", todo)
	}
	if todo == dieAfterClaim {
		die()
	}
	time.Sleep(rand.N(2 * time.Millisecond)) // so that a key's messages would overtake if they could
	if _, err := tx.Exec(ctx, `INSERT INTO effects (id, key, redelivered) VALUES ($1, $2, $3)`, m.ID, m.Key, m.Redelivered); err != nil {
		return err
	}
	switch todo {
	case dieAfterEffect:
		die()
	case failOnce:
		if !c.failed.Swap(true) {
			return errors.New("not this time")
		}
	case failAlways:
		return fmt.Errorf("declined: %s", strings.Repeat("x", 200<<10))
	case panicAlways:
		panic("out of range")
	case hang:
		<-ctx.Done()
	case awaitStop:
		<-c.stopping
	}
	return nil
}

func applyTransfer(ctx context.Context, tx pgx.Tx, m inbox.Message) error {
	var from, to, amount int
	if _, err := fmt.Sscan(string(m.Body), &from, &to, &amount); err != nil {
		return err
	}
	_, err := tx.Exec(ctx, `
		UPDATE accounts SET balance = balance + CASE id WHEN $1 THEN -$3::int ELSE $3::int END
		WHERE id = ANY (ARRAY[least($1::int, $2::int), greatest($1::int, $2::int)])`, from, to, amount)
	return err
}

func die() {
	_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	select {}
}
