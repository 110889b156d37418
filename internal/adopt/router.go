// Package adopt writes the SQL that feeds outbox.messages from a table made for
// Debezium's outbox event router, so that its consumers get the same records.
package adopt

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// Router holds those settings of Debezium's router that a trigger can match.
type Router struct {
	IDColumn, KeyColumn, PayloadColumn, RouteColumn string
	// Topic has the syntax of route.topic.replacement.
	Topic string
	// Headers has the syntax of table.fields.additional.placement, where
	// ":header" may be left out.
	Headers []string
	// Bytea is a value of binary.handling.mode.
	Bytea            string
	TombstoneOnEmpty bool
}

// DefaultRouter returns Debezium's defaults.
func DefaultRouter() Router {
	return Router{
		IDColumn: "id", KeyColumn: "aggregateid", PayloadColumn: "payload", RouteColumn: "aggregatetype",
		Topic: "outbox.event.${routedByValue}", Bytea: "bytes",
	}
}

func unmatched(feature, why string) error {
	return fmt.Errorf("cannot match %s: %s", feature, why)
}

// Under the default route.topic.regex, each of these stands for the whole value.
var routedByValue = regexp.MustCompile(`\$\{routedByValue\}|\$[01]`)

var looseSeparator = regexp.MustCompile(`^[.-]|\.\.|[._-]$`)

// topicParts returns the fixed text around each use of the route column.
func (r Router) topicParts() ([]string, error) {
	pattern := strings.TrimSpace(r.Topic)
	parts := routedByValue.Split(pattern, -1)
	if strings.ContainsAny(strings.Join(parts, ""), `$\{}`) {
		return nil, unmatched(fmt.Sprintf("the topic pattern %q (route.topic.replacement)", pattern),
			"only ${routedByValue} can be filled in")
	}
	// What a shell leaves of a pattern in double quotes has a separator with nothing beside it.
	if pattern == "" || len(parts) == 1 && looseSeparator.MatchString(pattern) {
		return nil, fmt.Errorf("the topic pattern %q looks cut short; put it in single quotes, or the shell removes ${routedByValue}", pattern)
	}
	return parts, nil
}

type header struct{ column, name string }

func (r Router) headers() ([]header, error) {
	var headers []header
	var problems []error
	taken := map[string]bool{}
	for _, entry := range splitList(strings.Join(r.Headers, ",")) {
		column, rest, placed := strings.Cut(entry, ":")
		placement, name, named := strings.Cut(rest, ":")
		if !named {
			name = column
		}
		placement, name = strings.ToLower(strings.TrimSpace(placement)), unquote(name)
		feature := fmt.Sprintf("%q (table.fields.additional.placement)", entry)
		switch {
		case placement == "envelope":
			problems = append(problems, unmatched(feature, "the relay sends the payload with no envelope; place the column in a header"))
		case placement == "partition":
			problems = append(problems, unmatched(feature, "the relay picks the partition from the key"))
		case placed && placement != "header" || name == "" || strings.Contains(name, ":"):
			problems = append(problems, fmt.Errorf("the header %q must have the form COLUMN or COLUMN:header:NAME", entry))
		case name == "id" || strings.HasPrefix(strings.ToLower(name), "outbox-"):
			problems = append(problems, unmatched(feature, "the headers id and outbox-* are the relay's own; leave it out or rename it"))
		case taken[name]:
			problems = append(problems, unmatched(feature, "a message has one header of each name"))
		}
		taken[name] = true
		headers = append(headers, header{column, name})
	}
	return headers, errors.Join(problems...)
}

func splitList(list string) (items []string) {
	for item := range strings.SplitSeq(list, ",") {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}

// unquote takes a name with or without SQL's double quotes.
func unquote(name string) string {
	name = strings.TrimSpace(name)
	if len(name) > 2 && name[0] == '"' && name[len(name)-1] == '"' {
		return strings.ReplaceAll(name[1:len(name)-1], `""`, `"`)
	}
	return name
}
