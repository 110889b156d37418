// Worker takes the messages that the receivers of a chaos run have stored, with
// the three SQL functions alone. Its argument is the database's URL.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	loops = 3
	// One attempt in so many fails after it has written its effect.
	failOneIn = 300
)

var errLost = errors.New("the lease is lost")

func main() {
	pool, err := pgxpool.New(context.Background(), fmt.Sprint(os.Args[1], "&idle_in_transaction_session_timeout=5s&pool_max_conns=", loops))
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	var running sync.WaitGroup
	for range loops {
		running.Go(func() {
			for ctx.Err() == nil {
				if err := takeOne(pool); err != nil {
					if !errors.Is(err, pgx.ErrNoRows) {
						log.Print(err)
					}
					_ = wait.For(ctx, 100*time.Millisecond)
				}
			}
		})
	}
	running.Wait()
}

func takeOne(pool *pgxpool.Pool) error {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	var receipt, id string
	// The lease is short enough that a frozen worker loses it and wakes as a rival.
	if err := pool.QueryRow(ctx, `SELECT receipt, message_id FROM inbox.take('workers', lease => '3s')`).Scan(&receipt, &id); err != nil {
		return err
	}
	err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		var won bool
		if err := tx.QueryRow(ctx, `SELECT inbox.finish($1)`, receipt).Scan(&won); err != nil {
			return err
		} else if !won {
			return errLost
		}
		if _, err := tx.Exec(ctx, `INSERT INTO workers_effects (id) VALUES ($1)`, id); err != nil {
			return err
		}
		if rand.IntN(failOneIn) == 0 {
			return errors.New("a passing failure, on purpose")
		}
		return nil
	})
	if err != nil {
		_, err = pool.Exec(ctx, `SELECT inbox.fail($1, $2)`, receipt, err.Error())
	}
	return err
}
