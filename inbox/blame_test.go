package inbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// raise fails with the message's body as the SQLSTATE.
func raise(ctx context.Context, tx pgx.Tx, m Message) error {
	_, err := tx.Exec(ctx, fmt.Sprintf(`DO $$ BEGIN RAISE SQLSTATE '%s'; END $$`, m.Body))
	return err
}

var databaseCodes = []string{"40001", "40P01", "25006", "53100", "57P01", "08P01"}

func TestAHandlerThatAlwaysBlamesAHealthyDatabaseIsParked(t *testing.T) {
	r := newRig(t)
	in := r.inbox(Config{MaxAttempts: 2}, func(ctx context.Context, tx pgx.Tx, m Message) error {
		if m.ID == "cuts its connection" {
			_, err := tx.Exec(ctx, `SELECT pg_terminate_backend(pg_backend_pid())`)
			return err
		}
		return raise(ctx, tx, m)
	})
	r.exec(`SELECT inbox.park('billing', 'waiting', message_id => 'parked', body => '40001')`)
	r.run(in)
	var all sync.WaitGroup
	for _, code := range append([]string{"cuts its connection"}, databaseCodes...) {
		all.Go(func() { assert.NoError(t, in.Process(r.ctx, message(code, "", code))) })
	}
	all.Wait()
	r.await(`(SELECT count(*) FROM inbox.parked WHERE reason = 'failed' AND attempts = 2 AND run_after IS NULL) = 8`)
	assert.Contains(t, r.log.String(), `msg="the handler failed" consumer=billing id=40P01`)
}

func TestFreeRetriesEndWithinAParkedMessagesLease(t *testing.T) {
	r := newRig(t)
	var calls, late atomic.Int32
	in := r.inbox(Config{MaxAttempts: 1, Timeout: time.Second}, func(ctx context.Context, tx pgx.Tx, m Message) error {
		calls.Add(1)
		// Another connection still sees the row, and a rival could lease it once it is due.
		late.Add(int32(len(r.column(`SELECT '' FROM inbox.parked WHERE run_after <= now()`))))
		time.Sleep(200 * time.Millisecond)
		return raise(ctx, tx, m)
	})
	r.exec(`SELECT inbox.park('billing', 'waiting', message_id => '1', body => '40001')`)
	r.run(in)
	r.await(`EXISTS (SELECT FROM inbox.parked WHERE reason = 'failed' AND attempts = 1 AND run_after IS NULL)`)
	assert.Greater(t, calls.Load(), int32(1))
	assert.Zero(t, late.Load())
	assert.Contains(t, r.log.String(), `msg="the handler failed"`)
}

func TestAPermanentFailureIsParkedAtOnceWhateverItsCode(t *testing.T) {
	r := newRig(t)
	calls := 0
	in := r.inbox(Config{}, func(ctx context.Context, tx pgx.Tx, m Message) error {
		calls++
		return errors.Join(raise(ctx, tx, m), ErrPermanent)
	})
	for _, code := range databaseCodes {
		r.process(in, message(code, "", code))
	}
	assert.Len(t, r.reasons(), len(databaseCodes))
	assert.Equal(t, len(databaseCodes), calls)
}

func TestAMessageThatKeepsLosingToOthersGetsATurnAlone(t *testing.T) {
	r := newRig(t)
	r.exec(`CREATE TABLE account AS SELECT 0 AS balance`)
	const credit = `UPDATE account SET balance = balance + 1`
	var in *Inbox
	var rivals sync.WaitGroup
	var sent atomic.Int32
	in = r.inbox(Config{Isolation: pgx.RepeatableRead, MaxAttempts: 1}, func(ctx context.Context, tx pgx.Tx, m Message) error {
		if m.ID == "slow" {
			done := make(chan struct{})
			rivals.Go(func() {
				defer close(done)
				assert.NoError(t, in.Process(r.ctx, message(fmt.Sprint(sent.Add(1)), "", "")))
			})
			select {
			case <-done:
			case <-time.After(2 * time.Second): // the rival is kept out
			}
		}
		_, err := tx.Exec(ctx, credit)
		return err
	})
	r.process(in, message("slow", "", ""))
	rivals.Wait()
	assert.Empty(t, r.reasons())
	assert.Equal(t, []string{fmt.Sprint(sent.Load() + 1)}, r.column(`SELECT balance::text FROM account`))
}

func TestShortOutagesCostARedeliveredMessageNothing(t *testing.T) {
	for _, outage := range []time.Duration{0, 200 * time.Millisecond} {
		for _, driver := range []string{"pgx", "database/sql"} {
			t.Run(fmt.Sprint(outage, " on ", driver), func(t *testing.T) {
				r := newRig(t)
				address, err := url.Parse(r.url)
				require.NoError(t, err)
				proxy := testenv.NewProxy(t, address.Host)
				address.Host = proxy.Addr()
				calls := 0
				// Every other outage meets the handler's statement, and the rest meet the commit.
				handle := func(effect func() error) error {
					if calls++; calls > 2*maxStarts {
						return effect()
					}
					if proxy.Cut(); outage > 0 {
						proxy.Refuse(true)
						time.AfterFunc(outage, func() { proxy.Refuse(false) })
					}
					time.Sleep(50 * time.Millisecond) // the proxy closes its sockets meanwhile
					if calls%2 == 0 {
						return nil
					}
					return effect()
				}
				config := r.config(Config{MaxAttempts: 1})
				in, err := New(r.pool(address.String()), config, func(ctx context.Context, tx pgx.Tx, m Message) error {
					return handle(func() error { return apply(ctx, tx, m) })
				})
				if driver != "pgx" {
					db, openErr := sql.Open("pgx", address.String())
					require.NoError(t, openErr)
					t.Cleanup(func() { _ = db.Close() })
					in, err = NewSQL(db, config, func(ctx context.Context, tx *sql.Tx, _ Message) error {
						return handle(func() error { _, err := tx.ExecContext(ctx, effectSQL, "x"); return err })
					})
				}
				require.NoError(t, err)
				r.process(in, Message{ID: "1", Body: []byte("x"), Redelivered: true})
				assert.Empty(t, r.reasons())
				assert.Equal(t, []string{"x"}, r.effects())
			})
		}
	}
}
