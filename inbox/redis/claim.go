package redis

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

var (
	//go:embed claim.lua
	claimSource string
	claimScript = goredis.NewScript(claimSource)
)

// ErrLeaseLost is the cause of a handler's context when its lease could not be
// renewed, so that another process may be running the message.
var ErrLeaseLost = errors.New("redis: the lease on the message was lost")

// The script's answers, beside the reasons to park.
const (
	held    = "held"
	done    = "done"
	busy    = "busy"
	suspect = "suspect"
)

// claim is one message on its way through the inbox.
type claim struct {
	message inbox.Message // with the id that it is claimed under
	digest  string        // of the body; empty matches any
	sent    time.Time     // zero if unknown
	forced  bool          // an operator retries or discards it, so its age and crashes are not checked

	owner string    // new for each attempt
	alone bool      // no other handler of this process runs beside it
	asked time.Time // the lease counts from here at the earliest
}

// step runs one step of the script. Once begun, it outlives ctx. It takes a
// copy of the claim, as a call that timed out may still be reading it.
func (in *Inbox) step(ctx context.Context, name string, c claim) (string, error) {
	if in.locks != nil {
		return in.redlockStep(context.WithoutCancel(ctx), name, c)
	}
	answers, err := in.runScript(ctx, name, c, in.config.Lease)
	if err != nil {
		return "", err
	}
	return answers[0], nil
}

func (in *Inbox) runScript(ctx context.Context, name string, c claim, lease time.Duration) ([]string, error) {
	var sent any = ""
	if !c.sent.IsZero() {
		sent = c.sent.UnixMilli()
	}
	key := in.config.Prefix + "claim:" + inbox.IdempotencyKey(in.config.Consumer, c.message.ID)
	return majority(ctx, in.servers, func(ctx context.Context, server goredis.UniversalClient) (string, error) {
		return claimScript.Run(ctx, server, []string{key}, name, c.owner, c.digest,
			lease.Milliseconds(), in.config.Retention.Milliseconds(), sent, c.alone, c.forced).Text()
	})
}

// settle repeats a step until Redis takes it or ctx ends.
func (in *Inbox) settle(ctx context.Context, name string, c claim) error {
	return in.retry.Persist(ctx, func() error {
		_, err := in.step(ctx, name, c)
		return err
	})
}

// acquire takes the message's lease. It waits while another process has it or
// Redis is down, and so fails only when ctx ends. Otherwise the caller must call leave.
func (in *Inbox) acquire(ctx context.Context, c *claim) (answer string, leave func(), err error) {
	c.owner, c.alone = rand.Text(), false
	for n := 1; ctx.Err() == nil; n++ {
		turn := in.alone.RLocker()
		if c.alone {
			turn = &in.alone
		}
		turn.Lock()
		if err = ctx.Err(); err == nil {
			c.asked = time.Now()
			answer, err = in.step(ctx, "acquire", *c)
		}
		if err == nil && answer != busy && answer != suspect {
			return answer, turn.Unlock, nil
		}
		turn.Unlock()
		if err == nil && answer == suspect {
			c.alone = true
		} else {
			in.retry.Pause(ctx, n, err)
		}
	}
	return "", nil, ctx.Err()
}

// handle runs the handler under the lease. A handler that returns nil after its
// context has ended may have given up half-way, so that is a failure too.
func (in *Inbox) handle(ctx context.Context, c claim) (err error) {
	leased, lose := context.WithCancelCause(context.WithoutCancel(ctx))
	defer lose(nil)
	if time.Since(c.asked) >= in.trustedLease() {
		return ErrLeaseLost
	}
	go in.renew(leased, c, func() { lose(ErrLeaseLost) })
	ctx, cancel := context.WithTimeout(leased, in.config.Timeout)
	defer cancel()

	start := time.Now()
	defer func() {
		in.metrics.HandlerTime.Observe(time.Since(start).Seconds())
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		} else if cause := context.Cause(ctx); err == nil || errors.Is(cause, ErrLeaseLost) {
			err = cause
		}
	}()
	c.message.IdempotencyKey = inbox.IdempotencyKey(in.config.Consumer, c.message.ID)
	return in.handler(ctx, c.message)
}

// trustedLease ends a little early, so that the handler hears of the loss
// before a rival can start.
func (in *Inbox) trustedLease() time.Duration { return in.config.Lease / 10 * 9 }

func (in *Inbox) renew(ctx context.Context, c claim, lose func()) {
	expiry := time.AfterFunc(in.trustedLease()-time.Since(c.asked), lose)
	defer expiry.Stop()
	for wait.For(ctx, in.config.Lease/5) == nil {
		asked := time.Now()
		if answer, err := in.step(ctx, "renew", c); answer == held {
			expiry.Reset(in.trustedLease() - time.Since(asked))
		} else if err == nil {
			lose()
		}
	}
}
