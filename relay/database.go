package relay

import (
	"context"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/store"
)

// database is a *store.Store, or the simulation's model of one.
type database interface {
	Prepare(ctx context.Context) error
	Survey(ctx context.Context, look store.Look) (*store.Survey, error)
	Transactions(ctx context.Context, writers []string) (map[string]uint64, error)
	Claim(ctx context.Context, request store.Request) (*store.Claim, error)
	Spend(ctx context.Context, rows []*rules.Row) error
	Listen(ctx context.Context, address store.Address, limit time.Duration) (*store.Listener, error)
	Backlog(ctx context.Context, floors [store.Lanes]store.Floor) (store.Backlog, error)
	Close()

	// For the chores.
	NextDue(ctx context.Context) (time.Duration, error)
	Promote(ctx context.Context, limit int) (int, error)
	Purge(ctx context.Context, cursor *store.PurgeCursor, age time.Duration, limit int) (int, error)
	EndOverdue(ctx context.Context) (int, error)
	HeldKeys(ctx context.Context, after rules.Key, limit int) ([]rules.Key, map[rules.Key]rules.Stuck, error)
	Reopen(ctx context.Context, lane int, releases []rules.Release) error
}
