package outboxes

import (
	"cmp"
	"context"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pgpool"
)

// Search is a command's look for outboxes.
type Search struct {
	Command     string        // in pg_stat_activity
	Connections int           // for each server
	Patience    time.Duration // with each server or database
	// Name, if it is an outbox's full name, ends the search at that one.
	Name string
}

// Open is Find for a caller that goes on afterwards, and so has to close the connections.
func (s Selection) Open(ctx context.Context, search Search) (all []Outbox, closeAll func(), err error) {
	pools := map[string]*pgpool.Pool{}
	servers, err := s.Servers(outboxdb.Use{Command: search.Command, Pool: func(host string) *pgpool.Pool {
		if pools[host] == nil {
			pools[host] = pgpool.New(search.Connections)
		}
		return pools[host]
	}})
	if err != nil {
		return nil, nil, err
	}
	closeAll = func() {
		for _, pool := range pools {
			pool.CloseIdle()
		}
	}
	if all = s.findNamed(ctx, servers, search); all == nil {
		all = slices.Concat(Map(servers, len(servers), func(server Server) []Outbox { return s.findOn(ctx, server, search) })...)
		slices.SortFunc(all, func(a, b Outbox) int { return strings.Compare(a.Name(), b.Name()) })
	}
	return all, closeAll, nil
}

// findNamed looks only where a full name points, so that trouble elsewhere costs nothing.
func (s Selection) findNamed(ctx context.Context, servers []Server, search Search) []Outbox {
	parts := strings.Split(search.Name, "/")
	if len(parts) == 2 {
		parts = slices.Insert(parts, 0, "")
	}
	i := slices.IndexFunc(servers, func(server Server) bool { return server.Shard == parts[0] })
	if len(parts) != 3 || i < 0 {
		return nil
	}
	if len(s.Databases) > 0 {
		database, err := url.PathUnescape(parts[1])
		if err != nil || !s.Databases.matcher()(database) {
			return nil
		}
		s.Databases = Names{database}
	}
	search.Patience = max(search.Patience, findTimeout) // it keeps no other waiting
	for _, o := range s.findOn(ctx, servers[i], search) {
		if o.Err == nil && o.Name() == search.Name {
			return []Outbox{o}
		}
	}
	return nil
}

// Only returns the place of a selection that is not Several. It does not connect.
func (s Selection) Only() (Place, error) {
	if len(s.Databases) > 0 {
		return Place{Database: s.Databases[0], Schema: s.Schemas[0]}, nil
	}
	own, err := s.Address.Database()
	return Place{Database: own, Schema: s.Schemas[0]}, err
}

// AddressOf leads to a place's database.
func (s Selection) AddressOf(p Place) (outboxdb.Address, error) {
	address := s.Address
	if p.Shard != "" {
		shards, err := s.Shards()
		if err != nil {
			return address, err
		}
		address = outboxdb.Address{BeforeConnect: s.ShardLogin}
		for _, shard := range shards {
			if shard.Name == p.Shard {
				address.URL = shard.URL
			}
		}
		if address.URL == "" {
			return address, outboxdb.Invalid("the shard %q has left RELAY_SHARDS_FILE", p.Shard)
		}
	}
	return s.Into(address, p), nil
}

// Into turns an address of a place's server into one of its database.
func (s Selection) Into(server outboxdb.Address, p Place) outboxdb.Address {
	if len(s.Databases) == 0 {
		return server
	}
	return outboxdb.Address{URL: server.URL, BeforeConnect: func(ctx context.Context, config *pgx.ConnConfig) error {
		if config.Database = p.Database; server.BeforeConnect == nil {
			return nil
		}
		return server.BeforeConnect(ctx, config)
	}}
}

// Pick returns the outboxes that a name stands for: the one whose full name it is, or else those
// with such a schema, database, shard or database/schema. Hidden may hold more, but could not be looked at.
func Pick(all []Outbox, name string) (matches, hidden []Outbox) {
	if i := slices.IndexFunc(all, func(o Outbox) bool { return o.Name() == name }); i >= 0 {
		return all[i : i+1], nil
	}
	for _, o := range all {
		switch {
		case slices.Contains(o.ShortNames(), name):
			matches = append(matches, o)
		case o.Err != nil && o.mayHide(name):
			hidden = append(hidden, o)
		}
	}
	return matches, hidden
}

// ShortNames are what Pick takes beside the full name.
func (p Place) ShortNames() []string {
	return []string{p.Schema, p.Database, cmp.Or(p.Shard, p.Database), Place{"", p.Database, p.Schema}.Name()}
}

func (p Place) mayHide(name string) bool {
	if !strings.Contains(name, "/") {
		return p.Database == "*" || p.Schema == "*"
	}
	return Names{p.Name(), Place{"", p.Database, p.Schema}.Name()}.matcher()(name)
}

// Unmatched returns the patterns for databases and for schemas that certainly took none of these outboxes.
func (s Selection) Unmatched(all []Outbox) (databases, schemas []string) {
	unmatched := func(names Names, of func(Outbox) string) []string {
		return slices.DeleteFunc(slices.Clone(names), func(name string) bool {
			matches := Names{name}.matcher()
			return !isPattern(name) || slices.ContainsFunc(all, func(o Outbox) bool { return of(o) == "*" || matches(of(o)) })
		})
	}
	return unmatched(s.Databases, func(o Outbox) string { return o.Database }), unmatched(s.Schemas, func(o Outbox) string { return o.Schema })
}
