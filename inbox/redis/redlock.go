package redis

import (
	"context"
	"errors"
	"slices"

	"github.com/go-redsync/redsync/v4"
	"github.com/go-redsync/redsync/v4/redis"
	pools "github.com/go-redsync/redsync/v4/redis/goredis/v9"
	goredis "github.com/redis/go-redis/v9"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
)

// NewRedlock is New for three or more independent servers, of which a majority
// must answer. A message's lease is a Redlock, and its done mark or parked copy
// is on a majority before it is acknowledged. It does not connect.
func NewRedlock(clients []goredis.UniversalClient, config Config, handler Handler) (*Inbox, error) {
	if len(clients) < 3 {
		return nil, errors.New("redis: a Redlock needs at least three servers")
	}
	var all []redis.Pool
	for i, client := range clients {
		if slices.ContainsFunc(clients[:i], func(other goredis.UniversalClient) bool { return sameServer(client, other) }) {
			return nil, errors.New("redis: a server is given twice, and would have two votes")
		}
		all = append(all, pools.NewPool(client))
	}
	in, err := newInbox(slices.Clone(clients), config, handler)
	if err == nil {
		in.locks = redsync.New(all...)
	}
	return in, err
}

func sameServer(a, b goredis.UniversalClient) bool {
	x, _ := a.(*goredis.Client)
	y, _ := b.(*goredis.Client)
	// The clients of a Sentinel all have one made-up address.
	return a == b || x != nil && y != nil && x.Options().Addr == y.Options().Addr && x.Options().Addr != "FailoverClient"
}

// redlockStep is step with the lease in a Redlock. The script then gets no lease
// of its own, and only keeps each server's record of the message.
func (in *Inbox) redlockStep(ctx context.Context, name string, c claim) (string, error) {
	mutex := in.locks.NewMutex(in.config.Prefix+"lock:"+inbox.IdempotencyKey(in.config.Consumer, c.message.ID),
		redsync.WithExpiry(in.config.Lease), redsync.WithTimeoutFactor(0.25), redsync.WithFailFast(true),
		redsync.WithValue(c.owner), redsync.WithGenValueFunc(func() (string, error) { return c.owner, nil }))
	unlock := func() { _, _ = within(ctx, callTimeout, mutex.UnlockContext) } // or else it expires
	switch name {
	case "renew":
		return leaseAnswer(within(ctx, callTimeout, mutex.ExtendContext))
	case "acquire":
		answer, err := leaseAnswer(within(ctx, callTimeout, func(ctx context.Context) (bool, error) { return true, mutex.TryLockContext(ctx) }))
		if answer != held {
			return answer, err
		}
		if answer, err = in.consult(ctx, c); answer != held {
			unlock()
		}
		return answer, err
	}
	_, err := in.runScript(ctx, name, c, 0)
	if err == nil {
		unlock()
	}
	return "", err
}

func leaseAnswer(ok bool, err error) (string, error) {
	if _, taken := errors.AsType[*redsync.ErrTaken](err); taken || !ok && err == nil {
		return busy, nil
	}
	// Rivals that split the servers between them all fail, with nothing wrong.
	if _, split := errors.AsType[*redsync.ErrNodeTaken](err); split {
		if _, down := errors.AsType[*redsync.RedisError](err); !down {
			return busy, nil
		}
	}
	if err != nil {
		return "", err
	}
	return held, nil
}

// consult reads a majority's records. Any two majorities share a server, so one done mark decides.
func (in *Inbox) consult(ctx context.Context, c claim) (string, error) {
	answers, err := in.runScript(ctx, "acquire", c, 0)
	switch {
	case err != nil:
		return "", err
	case slices.Contains(answers, done): // perhaps on a minority, if its writer died
		_, err = in.runScript(ctx, "finish", c, 0)
		return done, err
	}
	for _, answer := range []string{retry.Conflict, retry.TooOld, retry.Crashed, suspect} {
		if slices.Contains(answers, answer) {
			return answer, nil
		}
	}
	return held, nil
}
