package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

var notProduct = regexp.MustCompile(`^(\.\w|(test|bench|clients|examples|docs|deploy|internal/testenv|sinks/sinktest|sinks/cloudevents/readback)$)|testdata$|node_modules$`)

// eachProductFile gives every file's path in the repository, and its syntax if it is Go.
func eachProductFile(t *testing.T, fn func(name string, syntax *ast.File)) {
	require.NoError(t, fs.WalkDir(os.DirFS("../.."), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && notProduct.MatchString(name):
			return fs.SkipDir
		case entry.IsDir(), strings.HasSuffix(name, "_test.go"):
		case strings.HasSuffix(name, ".go"):
			syntax, err := parser.ParseFile(token.NewFileSet(), "../../"+name, nil, 0)
			fn(name, syntax)
			return err
		default:
			fn(name, nil)
		}
		return nil
	}))
}

// Each package may import only these of the project's own. An entry that ends
// in a slash stands for all below it. TestImportGraph looks at other people's.
func TestPackagesImportOnlyWhatLiesBeneathThem(t *testing.T) {
	allowed := map[string]string{
		"cmd/relay":              "internal/ sinks sinks/ outbox inbox inbox/kafka inbox/rabbitmq",
		"relay":                  "internal/engine internal/metrics internal/pgschema sinks",
		"outbox":                 "internal/pgschema",
		"inbox":                  "inbox/internal/ internal/inboxdb internal/inboxmetrics internal/migrate internal/wait sinks",
		"inbox/":                 "inbox inbox/internal/ internal/feed internal/rules internal/wait sinks sinks/rabbitmq",
		"sinks/":                 "sinks sinks/internal/ internal/kafkaauth internal/sinkwrap internal/transactional internal/wait",
		"internal/dashboard":     "internal/admin internal/engine internal/inboxdb internal/migrate internal/outboxdb internal/pasted internal/rules internal/term internal/wait sinks",
		"internal/receiver":      "inbox internal/feed internal/inboxdb internal/inboxmetrics internal/migrate internal/wait",
		"internal/inboxmetrics":  "internal/inboxdb",
		"internal/metrics":       "internal/engine internal/outboxdb sinks",
		"internal/admin":         "internal/migrate internal/outboxdb internal/outboxes internal/inboxdb internal/pasted internal/term internal/wait",
		"internal/doctor":        "internal/admin internal/awslogin internal/outboxdb internal/inboxdb internal/migrate internal/outboxes internal/pgschema internal/remedy internal/term sinks",
		"internal/adopt":         "internal/outboxdb",
		"internal/engine":        "internal/outboxdb internal/migrate internal/pgschema internal/rules internal/transactional internal/wait sinks",
		"internal/daemon":        "internal/engine internal/migrate internal/outboxdb internal/outboxes internal/pgpool internal/pgschema internal/wait",
		"internal/outboxes":      "internal/config internal/migrate internal/outboxdb internal/pgpool",
		"internal/outboxdb":      "internal/migrate internal/pasted internal/pgerr internal/pgpool internal/pgschema internal/pgurl internal/rules sinks",
		"internal/awslogin":      "internal/pgurl internal/remedy",
		"internal/kafkaauth":     "internal/remedy",
		"internal/oauth":         "internal/remedy",
		"internal/pgurl":         "internal/remedy",
		"internal/config":        "internal/pgurl",
		"internal/inboxdb":       "internal/migrate internal/pgerr internal/wait",
		"internal/migrate":       "migrations internal/pgerr internal/pgschema internal/wait",
		"internal/tracing":       "internal/sinkwrap sinks",
		"internal/sinkwrap":      "internal/transactional sinks",
		"internal/transactional": "sinks",
		"internal/rules":         "sinks",
	}
	seen := 0
	eachProductFile(t, func(name string, syntax *ast.File) {
		if syntax == nil {
			return
		}
		entries, listed := allowed[path.Dir(name)]
		if top, below, _ := strings.Cut(name, "/"); !listed && strings.Contains(below, "/") {
			entries = allowed[top+"/"]
		}
		for _, spec := range syntax.Imports {
			if imported, own := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), testenv.Module+"/"); own {
				seen++
				assert.True(t, !notProduct.MatchString(imported) && slices.ContainsFunc(strings.Fields(entries), func(entry string) bool {
					return entry == imported || strings.HasSuffix(entry, "/") && strings.HasPrefix(imported, entry)
				}), "%s imports %s", name, imported)
			}
		}
	})
	assert.Positive(t, seen)
}

// Advice that quotes a statement for an operator to run, such as ALTER TABLE, is no SQL of ours.
func TestSQLLivesWithItsOwner(t *testing.T) {
	owners := map[string]string{"outbox": "internal/outboxdb/", "inbox": "internal/inboxdb/"}
	// The producer runs outbox.enqueue in its caller's transaction, and imports no database code of ours.
	const producer = "outbox/"
	mayRunSQL := regexp.MustCompile(`^(internal/(outboxdb|inboxdb|migrate)|migrations|outbox)/`)
	onTable := regexp.MustCompile(`\b(?:FROM|JOIN|INTO|UPDATE|SELECT)\s+(outbox|inbox)\.\w`)
	statement := regexp.MustCompile("^(`\\s*|\")(SELECT|WITH|INSERT|UPDATE|DELETE|SET|BEGIN|LISTEN|NOTIFY|EXPLAIN|SHOW)\\s")
	runs := regexp.MustCompile(`^((Query|QueryRow|Exec)(Context)?|SendBatch|CopyFrom)$`)

	found := map[string]int{}
	eachProductFile(t, func(name string, syntax *ast.File) {
		checkOwner := func(sql string) {
			for _, match := range onTable.FindAllStringSubmatch(sql, -1) {
				found[match[1]]++
				assert.True(t, strings.HasPrefix(name, owners[match[1]]) || strings.HasPrefix(name, "migrations/") ||
					strings.HasPrefix(name, producer) && match[0] == "SELECT outbox.e", "%s has SQL on the %s", name, match[1])
			}
		}
		if syntax == nil {
			if strings.Contains(name, ".sql") {
				assert.Regexp(t, mayRunSQL, name)
				checkOwner(repositoryFile(t, name))
			}
			return
		}
		ast.Inspect(syntax, func(node ast.Node) bool {
			switch node := node.(type) {
			case *ast.BasicLit:
				checkOwner(node.Value)
				assert.False(t, statement.MatchString(node.Value) && !mayRunSQL.MatchString(name), "%s has the statement %.60s", name, node.Value)
			case *ast.CallExpr:
				if method, ok := node.Fun.(*ast.SelectorExpr); ok && len(node.Args) > 0 && runs.MatchString(method.Sel.Name) {
					assert.Regexp(t, mayRunSQL, name, "it calls %s", method.Sel.Name)
				}
			}
			return true
		})
	})
	assert.Len(t, found, len(owners), "the pattern still finds the owners' own SQL")
}
