// Command dev leaves PostgreSQL, RabbitMQ and a relay running on loopback, with
// traffic and a few dead letters to look at. Run it with make dev.
package main

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func main() {
	limit := flag.Duration("for", 0, "stop this long after the stack is ready, such as 10m (default: at Ctrl-C)")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, *limit); err != nil && ctx.Err() == nil {
		fmt.Fprintln(os.Stderr, "dev:", err)
		os.Exit(1)
	}
}

type stack struct {
	programs *testenv.Workspace
	postgres *testenv.Postgres
	rabbitmq *testenv.RabbitMQ
}

func (s *stack) start(ctx context.Context) error {
	// Installing comes first and alone, as it may ask for a password.
	for _, server := range []string{"postgres", "rabbitmq"} {
		if err := testenv.Install(ctx, server); err != nil {
			return err
		}
	}
	fmt.Println("Building the relay, and starting postgres and rabbitmq on loopback")
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) { s.programs, err = testenv.Build(ctx, "cmd/relay"); return })
	group.Go(func() (err error) { s.postgres, err = testenv.StartPostgres(ctx); return })
	group.Go(func() (err error) { s.rabbitmq, err = testenv.StartRabbitMQ(ctx); return })
	return group.Wait()
}

func (s *stack) close() {
	if s.programs != nil {
		s.programs.Close()
	}
	if s.postgres != nil {
		s.postgres.Close()
	}
	if s.rabbitmq != nil {
		s.rabbitmq.Close()
	}
}

func run(ctx context.Context, limit time.Duration) error {
	var s stack
	defer s.close()
	if err := s.start(ctx); err != nil {
		return err
	}
	port, err := testenv.FreePort()
	if err != nil {
		return err
	}
	addr, token, binary := fmt.Sprintf("127.0.0.1:%d", port), rand.Text(), filepath.Join(s.programs.Dir(), "relay")
	env := []string{"RELAY_DATABASE_URL=" + s.postgres.URL("postgres"), "RELAY_SINK=rabbitmq", "RELAY_RABBITMQ_URL=" + s.rabbitmq.URL()}
	spawn := func(command string) (*testenv.Process, error) {
		cmd := exec.Command(binary, command)
		cmd.Env = append([]string{"RELAY_HTTP_ADDR=" + addr, "RELAY_ADMIN_TOKEN=" + token,
			"RELAY_MAX_ATTEMPTS=3", "RELAY_RETRY_MIN=300ms", "RELAY_RETENTION=1h"}, env...)
		return s.programs.Spawn(command, cmd)
	}

	migrate, err := spawn("migrate")
	if err != nil {
		return err
	}
	if err := migrate.Wait(ctx); err != nil {
		return err
	}
	db, err := pgx.Connect(ctx, s.postgres.URL("postgres"))
	if err != nil {
		return err
	}
	defer func() { _ = db.Close(ctx) }()
	if err := subscribe(s.rabbitmq.URL(), "orders"); err != nil {
		return err
	}
	relay, err := spawn("run")
	if err != nil {
		return err
	}
	if err := stageDeadLetters(ctx, db); err != nil {
		return fmt.Errorf("%w\n%s", err, relay.Log())
	}
	// With the missing binding in place, a retry of the invoices succeeds.
	if err := subscribe(s.rabbitmq.URL(), "invoices"); err != nil {
		return err
	}

	fmt.Printf("\n  Dashboard  http://%s/\n  Token      %s\n\nFor the commands, in another terminal:\n\n  export '%s'\n  %s status\n\n",
		addr, token, strings.Join(env, "' '"), binary)
	fmt.Println("Ctrl-C stops everything and removes its data.")
	var timeUp <-chan time.Time
	if limit > 0 {
		timeUp = time.After(limit)
	}
	for ticker := time.Tick(100 * time.Millisecond); ; {
		select {
		case <-timeUp:
			return nil
		case <-relay.Done():
			return fmt.Errorf("the relay ended early:\n%s", relay.Log())
		case <-ticker:
			if err := writeOrders(ctx, db); err != nil {
				return err
			}
		}
	}
}
