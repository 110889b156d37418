// Command withdb runs a command beside a PostgreSQL of its own. DATABASE_URL
// names a database with the outbox and the inbox, whose role may create others.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "withdb:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) == 0 {
		return errors.New("give a command to run")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := testenv.Install(ctx, "postgres"); err != nil {
		return err
	}
	server, err := testenv.StartPostgres(ctx, "fsync=off")
	if err != nil {
		return err
	}
	defer server.Close()
	if err := server.Exec(ctx, "postgres", "CREATE DATABASE app"); err != nil {
		return err
	}
	if err := install(ctx, server.URL("app")); err != nil {
		return err
	}
	command := exec.CommandContext(ctx, args[0], args[1:]...)
	command.Env = append(os.Environ(), "DATABASE_URL="+server.URL("app"))
	command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stdout, os.Stderr
	return command.Run()
}

func install(ctx context.Context, url string) error {
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()
	for _, schema := range []string{"outbox", "inbox"} {
		if _, err := migrate.Apply(ctx, conn, schema, slog.Default()); err != nil {
			return err
		}
	}
	return nil
}
