package main

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// An application that imports outbox, inbox or relay must compile no broker or
// Redis client, and one that imports an adapter no client but that adapter's.
// The lists hold whatever the project's own packages beneath each one import,
// beside the standard library, so a new client cannot slip past them.
func TestImportGraph(t *testing.T) {
	const pgx, prometheus, otel = "github.com/jackc/pgx/v5", "github.com/prometheus/", "go.opentelemetry.io/otel"
	inbox := []string{pgx, prometheus, "golang.org/x/", "github.com/gowebpki/jcs", "./inbox$", "./inbox/internal/", "./internal/", "./migrations", "./sinks$",
		otel + "$", otel + "/attribute$", otel + "/codes$", otel + "/propagation$", otel + "/trace$"}
	for pkg, allowed := range map[string][]string{
		"sinks":            {},
		"migrations":       {},
		"outbox":           {pgx, "./internal/pgschema$", otel + "/propagation$", otel + "/trace$"},
		"relay":            {pgx, prometheus, "golang.org/x/", "github.com/google/uuid", "./internal/", "./migrations", "./sinks$"},
		"inbox":            inbox,
		"inbox/rabbitmq":   slices.Concat(inbox, []string{"github.com/rabbitmq/amqp091-go", "./sinks/rabbitmq$", "./sinks/internal/"}),
		"inbox/kafka":      slices.Concat(inbox, []string{"github.com/twmb/franz-go"}),
		"inbox/redis":      slices.Concat(inbox, []string{"github.com/redis/go-redis", "github.com/go-redsync/redsync"}),
		"sinks/sqs":        {"./sinks$", "./sinks/internal/", "github.com/aws/", "golang.org/x/"},
		"sinks/servicebus": {"./sinks$", "./sinks/internal/", "github.com/Azure/", "golang.org/x/"},
		"sinks/mqtt":       {"./sinks$", "./sinks/internal/", "github.com/eclipse/paho.golang"},
		"sinks/webhook":    {"./sinks$", "./sinks/internal/", "golang.org/x/"},
		"sinks/nats":       {"./sinks$", "./sinks/internal/", "github.com/nats-io/"},
		"sinks/stdout":     {"./sinks$"},
		"sinks/rabbitmq":   {"./sinks$", "./sinks/internal/", "github.com/rabbitmq/amqp091-go", "golang.org/x/"},
		"sinks/kafka":      {"./sinks$", "./sinks/internal/", "./internal/wait$", "./internal/kafkaauth$", "./internal/remedy$", "./internal/transactional$", "github.com/twmb/franz-go", "golang.org/x/"},
	} {
		format := `{{if and .Module .Module.Main}}{{join .Imports "\n"}}{{end}}`
		out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", format, testenv.Module+"/"+pkg).Output()
		require.NoError(t, err, pkg)
		require.NotEmpty(t, out, pkg)

		for path := range strings.FieldsSeq(string(out)) {
			if host, _, _ := strings.Cut(path, "/"); !strings.Contains(host, ".") {
				continue // the standard library
			}
			name := strings.Replace(path, testenv.Module, ".", 1) + "$"
			assert.True(t, slices.ContainsFunc(allowed, func(prefix string) bool { return strings.HasPrefix(name, prefix) }),
				"%s depends on %s", pkg, path)
		}
	}
}
