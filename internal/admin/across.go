package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
)

// Unread is an outbox that an answer leaves out.
type Unread struct {
	Outbox string `json:"outbox"`
	// Problem's Kind is unreachable, not_migrated, locked or unreadable.
	Problem
}

// Diagnose says why an outbox could not be read, and what to do.
func Diagnose(outbox string, err error) Unread {
	u := Unread{outbox, Problem{"unreadable", strings.Join(strings.Fields(err.Error()), " "), Command(outbox, "doctor")}}
	const noGrant = "42501"
	switch state := outboxdb.SQLState(err); {
	case errors.Is(err, migrate.ErrOldBinary):
		u.Next = "install a newer release of the relay"
	case errors.Is(err, migrate.ErrCopied):
		u.Kind, u.Next = "not_migrated", "relay migrate --rebind"
	case errors.Is(err, migrate.ErrOutdated):
		u.Kind, u.Next = "not_migrated", "relay migrate"
	case errors.Is(err, outboxes.ErrNoDatabase):
		u.Kind, u.Next = "unreachable", "create it, or correct RELAY_DATABASES"
	case outboxdb.IsLockTimeout(err):
		u.Kind, u.Text = "locked", "another session has locked one of its tables"
		u.Next = "wait for that session or end it; `" + u.Next + "` says how to find it"
	case errors.Is(err, errSlow):
		u.Next = "give it longer, by asking it alone with --outbox; `" + u.Next + "` looks for long transactions and bloat"
	case state == noGrant && outboxdb.IsConnectError(err):
		u.Kind, u.Next = "unreachable", "grant this role CONNECT on its database, or narrow RELAY_DATABASES"
	case state == "" || outboxdb.IsConnectError(err):
		u.Kind, u.Next = "unreachable", "start its database, or correct the address or name; `"+u.Next+"` tests that"
	case state == noGrant:
		u.Next = "give this role a reader's grants in its schema, as in docs/schema.md"
	}
	return u
}

// slowAfter is how long one outbox of several may keep an answer waiting.
const slowAfter = 10 * time.Second

var errSlow = fmt.Errorf("it did not answer within %s", slowAfter)

// Across reads several outboxes, and goes on past those that fail. It serves one command, and one call at a time.
type Across struct {
	// Unread grows with each call. An outbox in it is not asked again.
	Unread []Unread

	members     []*member // in the order of their names
	connections int
}

type member struct {
	*Admin
	db              *outboxdb.DB
	shard           string
	checked, failed bool
}

// NewAcross takes outboxes in the order of their names, and asks this many of a server at once.
func NewAcross(found []outboxes.Outbox, connections int) *Across {
	x := &Across{connections: connections}
	for _, o := range found {
		if o.Err != nil {
			x.Unread = append(x.Unread, Diagnose(o.Name(), o.Err))
		} else {
			x.members = append(x.members, &member{Admin: Named(o.DB, o.Name()), db: o.DB, shard: o.Shard})
		}
	}
	return x
}

// each returns a result for each member, which is zero if that has failed.
// Its error is a mistake in the request, or an interrupt.
func each[T any](ctx context.Context, x *Across, members []*member, read func(context.Context, *Admin) (T, error)) ([]T, error) {
	var shards []string
	places := map[string][]int{}
	for i, m := range members {
		if !m.failed {
			shards, places[m.shard] = append(shards, m.shard), append(places[m.shard], i)
		}
	}
	slices.Sort(shards)
	results := make([]T, len(members))
	failures := make([]error, len(members))
	ask := func(i int) (_ struct{}) {
		ctx, m := ctx, members[i]
		if len(x.members) > 1 {
			var cancel func()
			ctx, cancel = context.WithTimeoutCause(ctx, slowAfter, errSlow)
			defer cancel()
		}
		var result T
		var err error
		if !m.checked {
			m.checked, err = true, m.db.CheckSchema(ctx)
		}
		if err == nil {
			result, err = read(ctx, m.Admin)
		}
		if err == nil {
			results[i] = result
		} else if failures[i] = err; ctx.Err() != nil {
			failures[i] = context.Cause(ctx)
		}
		return
	}
	// Each server has its own turns, so that a slow one takes none of the others'.
	outboxes.Map(slices.Compact(shards), -1, func(shard string) []struct{} { return outboxes.Map(places[shard], x.connections, ask) })
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	for i, err := range failures {
		if errors.Is(err, outboxdb.ErrInvalid) {
			return nil, err
		} else if err != nil {
			members[i].failed, x.Unread = true, append(x.Unread, Diagnose(members[i].Outbox, err))
		}
	}
	return results, nil
}

// Read returns the names of the outboxes that have not failed.
func (x *Across) Read() []string {
	names := []string{}
	for _, m := range x.members {
		if !m.failed {
			names = append(names, m.Outbox)
		}
	}
	return names
}

// Destinations is Store.Destinations for them all.
func (x *Across) Destinations(ctx context.Context) (names []string, more bool, err error) {
	type known struct {
		names []string
		more  bool
	}
	all, err := each(ctx, x, x.members, func(ctx context.Context, a *Admin) (k known, err error) {
		k.names, k.more, err = a.Destinations(ctx)
		return k, err
	})
	for _, k := range all {
		names, more = append(names, k.names...), more || k.more
	}
	slices.Sort(names)
	return slices.Compact(names), more, err
}

// Status puts the worst first. With a destination, it leaves out the outboxes that have no trace of it.
func (x *Across) Status(ctx context.Context, destination string) (*Overview, error) {
	overviews, err := each(ctx, x, x.members, func(ctx context.Context, a *Admin) (*Overview, error) {
		if destination != "" {
			if names, more, err := a.Destinations(ctx); err != nil || !more && !slices.Contains(names, destination) {
				return nil, err
			}
		}
		return a.Status(ctx, destination)
	})
	all := &Overview{At: time.Now().UTC(), Destinations: []Status{}}
	for _, o := range overviews {
		if o != nil {
			all.Destinations, all.More = append(all.Destinations, o.Destinations...), all.More || o.More
		}
	}
	slices.SortStableFunc(all.Destinations, WorstFirst)
	return all, err
}

// Trace tells the message's story in each outbox that has it.
func (x *Across) Trace(ctx context.Context, id, destination string) ([]Trace, error) {
	traces, err := each(ctx, x, x.members, func(ctx context.Context, a *Admin) ([]Trace, error) { return a.Trace(ctx, id, destination) })
	return append([]Trace{}, slices.Concat(traces...)...), err
}

// Elsewhere is Admin.Elsewhere for every destination of the outboxes but one.
func (x *Across) Elsewhere(ctx context.Context, outbox string, verb outboxdb.Verb, f outboxdb.Filter) ([]outboxdb.Match, error) {
	f.Destination = ""
	others := slices.DeleteFunc(slices.Clone(x.members), func(m *member) bool { return m.Outbox == outbox })
	matches, err := each(ctx, x, others, func(ctx context.Context, a *Admin) ([]outboxdb.Match, error) { return a.Elsewhere(ctx, verb, f) })
	return slices.Concat(matches...), err
}
