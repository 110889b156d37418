package engine

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
)

// slowDatabase is empty, and takes its time to say so.
type slowDatabase struct {
	jobDatabase
	delay time.Duration
}

func (*slowDatabase) Poll(context.Context, outboxdb.PollRequest) (*outboxdb.Poll, error) {
	return &outboxdb.Poll{}, nil
}

func (d *slowDatabase) HeldKeys(context.Context, rules.Key, int) ([]rules.Key, map[rules.Key]rules.Stuck, error) {
	time.Sleep(d.delay)
	return nil, nil, nil
}

func (d *slowDatabase) ProbeRoutes(context.Context, int) (int, error) {
	time.Sleep(d.delay)
	return 0, nil
}

func (d *slowDatabase) Purge(context.Context, *outboxdb.PurgeCursor, time.Duration, int) (int, error) {
	time.Sleep(d.delay)
	return 0, nil
}

func TestJobsRestLongForASlowDatabaseButNotForOneStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		db := &slowDatabase{}
		j := &jobs{db: db, monitor: newMonitor(quiet), pollInterval: time.Second}
		j.monitor.report(partBroker, nil)
		floors := func() *[outboxdb.Lanes]outboxdb.Floor { return new(outboxdb.ZeroFloors()) }
		for name, step := range map[string]job{
			"rescuer": j.rescuer(rules.Policy{}, floors), "prober": j.prober(time.Second), "cleaner": j.cleaner(time.Second),
		} {
			restAfter := func(delay time.Duration) time.Duration {
				db.delay = delay
				rest, err := step(t.Context())
				require.NoError(t, err)
				return rest.usual
			}
			usual := restAfter(time.Millisecond)
			assert.Equal(t, usual, restAfter(10*time.Second), name)
			assert.GreaterOrEqual(t, restAfter(10*time.Second), 200*time.Second, name)
			assert.Equal(t, usual, restAfter(time.Millisecond), name)
		}
	})
}
