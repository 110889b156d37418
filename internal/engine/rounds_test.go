package engine

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
)

// rounds counts what a relay asks of its database. A test that expects something
// not to happen uses it to know that the relay has had its chance.
type rounds struct {
	database
	claims, writerPolls, scheduler, cleaner, rescuer, reaper atomic.Int64
}

func (r *rounds) Claim(ctx context.Context, request outboxdb.Request) (*outboxdb.Claim, error) {
	r.claims.Add(1)
	return r.database.Claim(ctx, request)
}

func (r *rounds) Poll(ctx context.Context, request outboxdb.PollRequest) (*outboxdb.Poll, error) {
	if request.Writers {
		r.writerPolls.Add(1)
	}
	return r.database.Poll(ctx, request)
}

func (r *rounds) NextDue(ctx context.Context) (time.Duration, error) {
	r.scheduler.Add(1)
	return r.database.NextDue(ctx)
}

func (r *rounds) Purge(ctx context.Context, cursor *outboxdb.PurgeCursor, age time.Duration, limit int) (int, error) {
	r.cleaner.Add(1)
	return r.database.Purge(ctx, cursor, age, limit)
}

func (r *rounds) HeldKeys(ctx context.Context, after rules.Key, limit int) ([]rules.Key, map[rules.Key]rules.Stuck, error) {
	r.rescuer.Add(1)
	return r.database.HeldKeys(ctx, after, limit)
}

func (r *rounds) EndOverdue(ctx context.Context) (int, error) {
	r.reaper.Add(1)
	return r.database.EndOverdue(ctx)
}

// awaitRounds waits until each loop has begun and ended n more rounds. A round
// is counted as it begins, so the next one shows that it has ended.
func (r *rig) awaitRounds(n int64, loops ...*atomic.Int64) {
	r.t.Helper()
	goals := make([]int64, len(loops))
	for i, loop := range loops {
		goals[i] = loop.Load() + n + 1
	}
	for i, loop := range loops {
		r.await("the relay to go round", func() bool { return loop.Load() >= goals[i] })
	}
}
