//go:build compat

package compat

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// names is a set of things that a program can rely on, each as a line of text.
type names map[string]bool

func (n names) add(format string, args ...any) { n[fmt.Sprintf(format, args...)] = true }

func (n names) String() string { return strings.Join(slices.Sorted(maps.Keys(n)), "\n") }

func (n names) without(other names) names {
	rest := maps.Clone(n)
	maps.DeleteFunc(rest, func(name string, _ bool) bool { return other[name] })
	return rest
}

func (n names) addJSON(t testing.TB, source, text string) {
	var walk func(path string, value any)
	walk = func(path string, value any) {
		n.add("JSON of %s: %s", source, path)
		switch value := value.(type) {
		case map[string]any:
			for name, member := range value {
				walk(path+"."+name, member)
			}
		case []any:
			for _, element := range value {
				walk(path+"[]", element)
			}
		case string, float64, bool:
			n.add("JSON of %s: %s is %T", source, path, value)
		}
	}
	var value any
	require.NoError(t, json.Unmarshal([]byte(text), &value), "%s: %s", source, text)
	walk("$", value)
}

func (n names) addMetrics(t testing.TB, text string) {
	for _, family := range matches(t, `# TYPE (outbox_\w+) (\w+)`, text) {
		n.add("metric %s is a %s", family[1], family[2])
	}
	for _, series := range matches(t, `(?m)^(outbox_\w+)\{(.*)\}`, text) {
		for _, label := range matches(t, `(\w+)="[^"]*"`, series[2]) {
			if series[1] == "outbox_relay_build_info" {
				label[0] = label[1] // the values differ from build to build
			}
			n.add("metric %s has %s", series[1], label[0])
		}
	}
}

// addHelp notes a command's flags, variables and subcommands.
func (n names) addHelp(s *site, v version, command string) {
	help, _ := s.run(s.command(reader, v.relay, command+" --help"))
	n.add("command relay%s", command)
	for _, flag := range matches(s.t, `(?m)^  (?:(-\w), |    )(--[\w-]+)( \S+)?  `, help) {
		n.add("flag relay%s %s%s", command, flag[2], flag[3])
		if flag[1] != "" {
			n.add("flag relay%s %s", command, flag[1])
		}
	}
	for _, entry := range regexp.MustCompile(`(?m)^  RELAY_.*`).FindAllString(help, -1) {
		for _, variable := range matches(s.t, `RELAY_\w+`, entry) {
			n.add("variable %s", variable[0])
		}
	}
	for _, list := range regexp.MustCompile(`(?m)^.*Commands:\n(  .*\n)+`).FindAllString(help, -1) {
		for _, sub := range matches(s.t, `(?m)^  (\S+)`, list) {
			n.addHelp(s, v, command+" "+sub[1])
		}
	}
}

const catalogSQL = `
	SELECT format('column %s.%s %s', attrelid::regclass, attname, format_type(atttypid, atttypmod))
	FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
	WHERE relnamespace::regnamespace::text IN ('outbox', 'inbox') AND relkind <> 'i' AND attnum > 0 AND NOT attisdropped
	UNION ALL
	SELECT format('function %s.%s(%s) returns %s', pronamespace::regnamespace, proname, pg_get_function_arguments(oid), pg_get_function_result(oid))
	FROM pg_proc WHERE pronamespace::regnamespace::text IN ('outbox', 'inbox')
	UNION ALL
	SELECT format('constraint %s on %s: %s', conname, conrelid::regclass, pg_get_constraintdef(oid))
	FROM pg_constraint WHERE connamespace::regnamespace::text IN ('outbox', 'inbox') AND contype IN ('p', 'u')
	UNION ALL
	SELECT format('trigger %s on %s', tgname, tgrelid::regclass) FROM pg_trigger WHERE NOT tgisinternal`

var lastOptional = regexp.MustCompile(`, [^,]+ DEFAULT [^,]+\) returns`)

// namesOf returns all that a version shows on a site.
func namesOf(s *site, v version) names {
	found := s.exercise(v)
	found.addHelp(s, v, "")
	for _, variable := range matches(s.t, `"(OTEL_\w+)"`, v.read(s.t, "cmd/*/*.go", "internal/*/*.go")) {
		found.add("variable %s", variable[1])
	}
	for _, object := range s.column(catalogSQL) {
		// A function that gains an optional argument still takes every earlier call.
		for ; !found[object]; object = lastOptional.ReplaceAllString(object, ") returns") {
			found.add("%s", object)
		}
	}
	return found
}

func TestEveryNameOfTheRelease(t *testing.T) {
	t.Parallel()
	released := namesOf(install(t, release), release)

	t.Run("is in the checkout", func(t *testing.T) {
		t.Parallel()
		assert.Empty(t, released.without(namesOf(install(t, release).migrate(checkout), checkout)).String())
	})
	t.Run("is there when the release runs on the new schema", func(t *testing.T) {
		t.Parallel()
		assert.Empty(t, released.without(namesOf(install(t, release).migrate(checkout), release)).String())
	})
	t.Run("is missed when it is gone", func(t *testing.T) {
		t.Parallel()
		missing := released.without(namesOf(install(t, damaged), damaged)).String()
		for _, name := range []string{
			"command relay adopt-debezium", "flag relay doctor --strict", "variable RELAY_LOG_FORMAT", "variable OTEL_SDK_DISABLED",
			"relay list: $.messages[].deliver_at", "$.skipped is float64", "route POST /discard",
			"outbox_relay_purged_total is a counter", `outbox_relay_publishes_total has outcome="refused"`, "outbox_inbox_conflicts_total",
			"function inbox.idempotency_key", "column inbox.parked.attempts integer",
		} {
			assert.Contains(t, missing, name)
		}
	})
	t.Run("was seen, as far as its source tells", func(t *testing.T) {
		seen := released.String() + "\n"
		for _, command := range matches(t, `flag (relay .*) --json`, seen) {
			assert.True(t, strings.Contains(seen, "JSON of "+command[1]), "nothing runs %s --json", command[1])
		}
		source := release.read(t, "cmd/relay/*.go", "internal/admin/*.go", "internal/parked/*.go", "sinks/stdout/*.go")
		for _, field := range matches(t, `json:"(\w+)[,"]`, source) {
			assert.True(t, strings.Contains(seen, "."+field[1]+"\n"), "no answer has the field %s", field[1])
		}
		for _, metric := range matches(t, "(?m)^\\| `([a-z_]+)[{`]", release.read(t, "docs/monitoring.md")) {
			assert.True(t, strings.Contains(seen, "_"+metric[1]+" is a "), "no scrape has the metric %s", metric[1])
		}
		for _, variable := range matches(t, "`(RELAY_\\w+)`", release.read(t, "docs/configuration.md")) {
			assert.True(t, released["variable "+variable[1]], "no help has the variable %s", variable[1])
		}
	})
}
