// Package outboxes finds the outboxes that the settings select: schemas, in
// databases, on servers.
package outboxes

import (
	"context"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

// Selection says where to look.
type Selection struct {
	Address outboxdb.Address
	// Shards returns the further servers as they are now. It is nil if there can be none.
	Shards func() ([]config.Shard, error)
	// ShardLogin is the BeforeConnect of their addresses. It is optional.
	ShardLogin func(context.Context, *pgx.ConnConfig) error
	// Databases is empty for each address's own.
	Databases, Schemas Names
	// Create also selects the full names of Schemas in a database that matches a pattern and has no outbox.
	Create bool
}

// Several reports whether the selection can hold more than one outbox.
func (s Selection) Several() bool {
	return s.Shards != nil || s.Databases.several() || s.Schemas.several()
}

// Names are full names, and patterns in which * matches anything.
type Names []string

func isPattern(name string) bool { return strings.Contains(name, "*") }

// HasPattern reports whether any of them is one.
func (n Names) HasPattern() bool { return slices.ContainsFunc(n, isPattern) }

func (n Names) several() bool { return len(n) > 1 || n.HasPattern() }

// full returns the names that are no pattern, each once.
func (n Names) full() []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.DeleteFunc(slices.Clone(n), isPattern))))
}

func (n Names) matcher() func(name string) bool {
	var patterns []string
	for _, name := range n {
		patterns = append(patterns, strings.ReplaceAll(regexp.QuoteMeta(strings.ToValidUTF8(name, "?")), `\*`, `.*`))
	}
	return regexp.MustCompile(`(?s)^(` + strings.Join(patterns, "|") + `)$`).MatchString
}

// Unmatched returns the patterns that match none of the names. A name that is * could be anything.
func (n Names) Unmatched(names []string) []string {
	return slices.DeleteFunc(slices.Clone(n), func(pattern string) bool {
		return !isPattern(pattern) || slices.Contains(names, "*") || slices.ContainsFunc(names, Names{pattern}.matcher())
	})
}

// Place is where an outbox is. Shard is empty on the first server. A * stands for
// whatever is in a server or database that could not be looked at.
type Place struct{ Shard, Database, Schema string }

var escape = strings.NewReplacer("%", "%25", "/", "%2F").Replace

// Name is database/schema, or shard/database/schema.
func (p Place) Name() string {
	return strings.ToValidUTF8(strings.TrimPrefix(p.Shard+"/"+escape(p.Database)+"/"+escape(p.Schema), "/"), "?")
}
