package main

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func repositoryFile(t *testing.T, path string) string {
	content, err := os.ReadFile("../../" + path)
	require.NoError(t, err)
	return string(content)
}

// exportedMetrics returns the scrapes of a running relay, a receiver and an inbox.
func exportedMetrics(t *testing.T) string {
	url := testenv.SharedPostgres(t).NewOutbox(t)
	relay := start(t, "run", "RELAY_DATABASE_URL="+url, "RELAY_SINK=stdout")
	var scrape string
	eventually(t, "backlog_messages", func() string { scrape = relay.get("/metrics"); return scrape })
	receiver := start(t, "receive", "RELAY_DATABASE_URL="+url, "RELAY_SOURCE=kafka", "RELAY_CONSUMER=mail", "RELAY_KAFKA_TOPICS=orders",
		"RELAY_KAFKA_BROKERS="+closedAddress(t))
	receiver.serves("/metrics", "backlog_messages")
	scrape += receiver.get("/metrics")

	pool, err := pgxpool.New(t.Context(), url)
	require.NoError(t, err)
	defer pool.Close()
	registry := prometheus.NewRegistry()
	_, err = inbox.New(pool, inbox.Config{Consumer: "billing", Metrics: registry}, func(context.Context, pgx.Tx, inbox.Message) error { return nil })
	require.NoError(t, err)
	return scrape + assert.HTTPBody(promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP, http.MethodGet, "/", nil)
}

func TestEveryMetricThatIsNamedIsExported(t *testing.T) {
	scrape := exportedMetrics(t)
	// A name after a colon belongs to a recording rule.
	selector := regexp.MustCompile(`[^:\w](outbox_(?:relay|inbox)_\w+)(\{.*?\})?`)
	matcher := regexp.MustCompile(`(\w+)=~?"([\w|]+)"`)
	for _, path := range []string{"deploy/prometheus/alerts.yml", "deploy/grafana/dashboard.json"} {
		named := selector.FindAllStringSubmatch(strings.ReplaceAll(repositoryFile(t, path), `\"`, `"`), -1)
		require.NotEmpty(t, named, path)
		exported := func(series string) {
			assert.True(t, regexp.MustCompile(`(?m)^`+series).MatchString(scrape), "%s names %s", path, series)
		}
		for _, metric := range named {
			exported(metric[1] + `\{`)
			for _, label := range matcher.FindAllStringSubmatch(metric[2], -1) {
				for value := range strings.SplitSeq(label[2], "|") {
					exported(fmt.Sprintf(`%s\{.*\b%s="%s"`, metric[1], label[1], value))
				}
			}
		}
	}

	page := repositoryFile(t, "docs/monitoring.md")
	for _, metric := range regexp.MustCompile(`# TYPE outbox_(?:relay|inbox)_(\w+)`).FindAllStringSubmatch(scrape, -1) {
		assert.True(t, strings.Contains(page, "`"+metric[1]), "docs/monitoring.md lacks %s", metric[1])
	}
}

func TestEveryVariableThatIsDeployedExists(t *testing.T) {
	known := strings.Fields(config.Help(sections()...))
	for _, path := range []string{"deploy/kubernetes/relay.yaml", "deploy/systemd/relay.env", "deploy/systemd/outbox-relay.service",
		"Dockerfile", "docker-compose.yml", "docs/deploy.md", "docs/commands.md"} {
		for _, name := range regexp.MustCompile(`RELAY_\w+`).FindAllString(repositoryFile(t, path), -1) {
			assert.True(t, slices.Contains(known, name), "%s names %s", path, name)
		}
	}
}

// The test does the kubelet's part, with the broker down.
func TestTheManifestKeepsTheDashboardReachableWhileNotReady(t *testing.T) {
	type probe struct {
		HTTPGet struct{ Path string } `yaml:"httpGet"`
	}
	var deployment, service struct {
		Spec struct {
			Selector        map[string]any
			PublishNotReady bool `yaml:"publishNotReadyAddresses"`
			Template        struct {
				Metadata struct{ Labels map[string]any }
				Spec     struct {
					Containers []struct {
						Args      []string
						Env       []struct{ Name, Value string }
						Readiness probe `yaml:"readinessProbe"`
						Liveness  probe `yaml:"livenessProbe"`
					}
				}
			}
		}
	}
	documents := yaml.NewDecoder(strings.NewReader(repositoryFile(t, "deploy/kubernetes/relay.yaml")))
	require.NoError(t, documents.Decode(&deployment))
	require.NoError(t, documents.Decode(&service))
	require.True(t, service.Spec.PublishNotReady)
	require.True(t, maps.Equal(service.Spec.Selector, deployment.Spec.Template.Metadata.Labels))

	postgres, secrets := testenv.SharedPostgres(t), t.TempDir()
	down := testenv.NewProxy(t, postgres.Addr())
	down.Refuse(true)
	for name, value := range map[string]string{
		"database-url": postgres.NewOutbox(t), "rabbitmq-url": "amqp://" + down.Addr(), "admin-token": strings.Repeat("0123abcd", 8),
	} {
		require.NoError(t, os.WriteFile(filepath.Join(secrets, name), []byte(value), 0o600))
	}
	container := deployment.Spec.Template.Spec.Containers[0]
	here := strings.NewReplacer("/run/secrets/relay", secrets, "$(NAMESPACE)", "shop", ":9464", "127.0.0.1:0")
	var env []string
	for _, variable := range container.Env {
		env = append(env, variable.Name+"="+here.Replace(variable.Value))
	}
	relay := start(t, strings.Join(container.Args, " "), env...)
	relay.serves(container.Readiness.HTTPGet.Path, "RabbitMQ")
	relay.serves(container.Readiness.HTTPGet.Path, "503")
	relay.serves(container.Liveness.HTTPGet.Path, "200 OK")

	addr := regexp.MustCompile(`addr\W+([\d.:]+)`).FindStringSubmatch(relay.stderr.String())[1]
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+addr, nil)
	require.NoError(t, err)
	request.Host = "outbox-relay.shop.svc:9464"
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	assert.Equal(t, http.StatusOK, response.StatusCode)
	assert.Contains(t, response.Header.Get("Content-Type"), "text/html")
}
