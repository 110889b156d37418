package inbox

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// healing makes an inbox whose handler fails on the body "flaky" as often as given.
func (r *rig) healing(failures int32, cause error) (*Inbox, *atomic.Int32) {
	config := r.config(Config{})
	config.MaxAttempts = 0
	calls := new(atomic.Int32)
	in, err := New(r.db, config, func(ctx context.Context, tx pgx.Tx, m Message) error {
		if string(m.Body) == "flaky" && calls.Add(1) <= failures {
			return cause
		}
		return apply(ctx, tx, m)
	})
	require.NoError(r.t, err)
	return in, calls
}

var errProvider = errors.New("the provider is down")

func TestAFailureHealsWithoutAnOperatorAndHoldsOnlyItsKey(t *testing.T) {
	r := newRig(t)
	in, calls := r.healing(6, errProvider)
	r.process(in, message("1", "a", "flaky"), message("2", "a", "second"), message("3", "b", "other"))
	assert.Equal(t, []string{"other"}, r.effects())
	assert.Equal(t, []string{"failed 5 t"}, r.column(`
		SELECT format('%s %s %s', reason, attempts, run_after - parked_at BETWEEN '0.9 s' AND '1 s') FROM inbox.parked WHERE message_id = '1'`))
	r.run(in)
	r.await(nothingParked)
	assert.Equal(t, []string{"other", "flaky", "second"}, r.effects())
	assert.EqualValues(t, 7, calls.Load())
}

func TestHealingEndsWhereThePolicySays(t *testing.T) {
	for name, c := range map[string]struct {
		policy, calls int
		cause         error
	}{"three": {3, 7, errProvider}, "one": {1, 5, errProvider}, "permanent": {3, 1, ErrPermanent}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.exec(fmt.Sprintf(`SELECT inbox.configure('billing', max_attempts => %d, retry_min => '1 ms')`, c.policy))
			in, calls := r.healing(1000, c.cause)
			r.process(in, message("1", "a", "flaky"))
			r.run(in)
			r.await(`EXISTS (SELECT FROM inbox.parked WHERE run_after IS NULL AND reason = 'failed')`)
			assert.EqualValues(t, c.calls, calls.Load())
		})
	}
}

func TestAProgramsOwnMaxAttemptsIsFinal(t *testing.T) {
	r := newRig(t)
	r.process(r.inbox(Config{MaxAttempts: 5}, func(context.Context, pgx.Tx, Message) error { return errProvider }), message("1", "a", "x"))
	assert.Equal(t, []string{"failed"}, r.column(`SELECT reason FROM inbox.parked WHERE run_after IS NULL`))
}
