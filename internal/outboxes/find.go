package outboxes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// ErrAbsent is the trouble of a schema that was named in full and holds no outbox.
var ErrAbsent = fmt.Errorf("%w: the schema has no outbox; run `relay migrate`", migrate.ErrOutdated)

// ErrNoDatabase is the trouble of a database that was named in full.
var ErrNoDatabase = errors.New("does not exist")

// Outbox is one that was found, or a place where one should be.
type Outbox struct {
	Place
	Installed outboxdb.Installed
	// Err says why there is no outbox to work on. DB is then nil, unless it is ErrAbsent.
	Err error
	DB  *outboxdb.DB
}

// Server is one of the selection's.
type Server struct {
	*outboxdb.Server
	Shard   string
	Address outboxdb.Address
}

// Servers returns the first server, then the shards. It leaves out an address that it has already. It does not connect.
func (s Selection) Servers(use outboxdb.Use) ([]Server, error) {
	servers := []Server{{Address: s.Address}}
	if s.Shards != nil {
		shards, err := s.Shards()
		if err != nil {
			return nil, err
		}
		for _, shard := range shards {
			servers = append(servers, Server{Shard: shard.Name, Address: outboxdb.Address{URL: shard.URL, BeforeConnect: s.ShardLogin}})
		}
	}
	var distinct []Server
	for _, server := range servers {
		var err error
		if server.Server, err = server.Address.Server(use); err != nil {
			return nil, err
		}
		switch i := slices.IndexFunc(distinct, func(other Server) bool {
			return other.Host == server.Host && other.User == server.User && (len(s.Databases) > 0 || other.Own == server.Own)
		}); {
		case i < 0:
			distinct = append(distinct, server)
		case distinct[i].Own != server.Own:
			return nil, fmt.Errorf("RELAY_SHARDS_FILE: %s has the host and user of %s, so RELAY_DATABASES would select the same outboxes on both: "+
				"remove that line", server.Shard, cmp.Or(distinct[i].Shard, "RELAY_DATABASE_URL"))
		}
	}
	return distinct, nil
}

// Unreachable stands for the outboxes of a server that could not be surveyed.
func (s Selection) Unreachable(server Server, err error) []Outbox {
	databases := Names{server.Own}
	if len(s.Databases) > 0 {
		databases = s.Databases.orAny()
	}
	var all []Outbox
	for _, database := range databases {
		all = append(all, s.Unread(server, database, err)...)
	}
	return all
}

// Unread stands for the outboxes of a database that could not be looked at.
func (s Selection) Unread(server Server, database string, err error) (all []Outbox) {
	for _, schema := range s.Schemas.orAny() {
		all = append(all, Outbox{Place: Place{server.Shard, database, schema}, Err: err})
	}
	return all
}

func (n Names) orAny() Names {
	if slices.ContainsFunc(n, isPattern) {
		return Names{"*"}
	}
	return n.full()
}

// DatabasesIn picks from a survey, and also returns the outboxes of databases that were named in full and do not exist.
// A pattern takes no template.
func (s Selection) DatabasesIn(server Server, survey outboxdb.Survey) (picked []outboxdb.DatabaseState, missing []Outbox) {
	if len(s.Databases) == 0 {
		return survey.Databases, nil
	}
	matches, full := s.Databases.matcher(), s.Databases.full()
	for _, d := range survey.Databases {
		if i := slices.Index(full, d.Name); i >= 0 {
			picked, full = append(picked, d), slices.Delete(full, i, i+1)
		} else if matches(d.Name) && !d.Template {
			picked = append(picked, d)
		}
	}
	for _, name := range full {
		missing = append(missing, s.Unread(server, name, fmt.Errorf("the database %q %w", name, ErrNoDatabase))...)
	}
	return picked, missing
}

// In returns the selected outboxes of one database.
func (s Selection) In(ctx context.Context, server Server, database *outboxdb.Database) ([]Outbox, error) {
	installed, err := database.Installed(ctx)
	if err != nil {
		return nil, err
	}
	var all []Outbox
	matches, full := s.Schemas.matcher(), s.Schemas.full()
	for _, i := range installed {
		if matches(i.Schema) {
			all = append(all, Outbox{Place: Place{server.Shard, database.Name, i.Schema}, Installed: i, DB: database.Outbox(i.Schema)})
			full = slices.DeleteFunc(full, func(name string) bool { return name == i.Schema })
		}
	}
	if byPattern := len(s.Databases) > 0 && !slices.Contains(s.Databases, database.Name); byPattern && len(installed) == 0 && !s.Create {
		return nil, nil
	}
	for _, schema := range full {
		all = append(all, Outbox{Place: Place{server.Shard, database.Name, schema}, Err: ErrAbsent, DB: database.Outbox(schema)})
	}
	return all, nil
}

// CommandConnections is the most that a command has to each server.
const CommandConnections = 4

const findTimeout = 15 * time.Second // for each server or database

// Find looks once, for a command of this name, and returns the outboxes in the order of their names.
// It goes on past what it cannot reach, and fails only on a mistake in the settings.
func (s Selection) Find(ctx context.Context, command string, connections int) ([]Outbox, error) {
	all, _, err := s.Open(ctx, Search{Command: command, Connections: connections, Patience: findTimeout})
	return all, err
}

func (s Selection) findOn(ctx context.Context, server Server, search Search) []Outbox {
	own := server.Database(server.Own)
	surveying, cancel := context.WithTimeout(ctx, search.Patience)
	defer cancel()
	survey, err := own.Survey(surveying, len(s.Databases) > 0)
	if err != nil {
		return s.Unreachable(server, err)
	}
	picked, missing := s.DatabasesIn(server, survey)
	return append(missing, slices.Concat(Map(picked, search.Connections, func(state outboxdb.DatabaseState) []Outbox {
		ctx, cancel := context.WithTimeout(ctx, search.Patience)
		defer cancel()
		database := own
		if state.Name != own.Name {
			database = server.Database(state.Name)
		}
		found, err := s.In(ctx, server, database)
		if err != nil {
			return s.Unread(server, state.Name, err)
		}
		return found
	})...)...)
}

// Map calls fn for each item, several at once, and returns the results in the items' order.
func Map[T, R any](items []T, atOnce int, fn func(T) R) []R {
	results := make([]R, len(items))
	var group errgroup.Group
	group.SetLimit(atOnce)
	for i, item := range items {
		group.Go(func() error {
			results[i] = fn(item)
			return nil
		})
	}
	_ = group.Wait() // none fails
	return results
}
