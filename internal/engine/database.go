package engine

import (
	"context"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// database is an *outboxdb.Queue, or the simulation's model of one. Each part
// of the engine sees only its share.
type database interface {
	pollDatabase
	claimDatabase
	jobDatabase
	listenDatabase
	Backlog(ctx context.Context, floors [outboxdb.Lanes]outboxdb.Floor) (outboxdb.Backlog, error)
}

type pollDatabase interface {
	Prepare(ctx context.Context) error
	Poll(ctx context.Context, request outboxdb.PollRequest) (*outboxdb.Poll, error)
	AnyFree(ctx context.Context) (bool, error)
	Transactions(ctx context.Context, writers []string) (map[string]uint64, error)
}

type claimDatabase interface {
	Claim(ctx context.Context, request outboxdb.Request) (*outboxdb.Claim, error)
	Spend(ctx context.Context, rows []*rules.Row) error
}

type listenDatabase interface {
	Listen(ctx context.Context, address outboxdb.Address, limit time.Duration) (*outboxdb.Listener, error)
}

type jobDatabase interface {
	Poll(ctx context.Context, request outboxdb.PollRequest) (*outboxdb.Poll, error)
	NextDue(ctx context.Context) (time.Duration, error)
	Promote(ctx context.Context, limit int) (int, error)
	Purge(ctx context.Context, cursor *outboxdb.PurgeCursor, age time.Duration, limit int) (int, error)
	ProbeRoutes(ctx context.Context, limit int) (int, error)
	WakeRoute(ctx context.Context, route sinks.Route, lane, limit int) (int, error)
	EndOverdue(ctx context.Context) (int, error)
	HeldKeys(ctx context.Context, after rules.Key, limit int) ([]rules.Key, map[rules.Key]rules.Stuck, error)
	Reopen(ctx context.Context, lane int, releases []rules.Release) error
}
