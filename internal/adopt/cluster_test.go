//go:build debezium

package adopt

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const (
	patience   = 2 * time.Minute
	partitions = 5
)

// cluster is Postgres, Kafka, and a Kafka Connect worker with Debezium.
type cluster struct {
	database
	kafka   *testenv.Kafka
	connect *testenv.Debezium
}

// newCluster starts with the connector "outbox" on the table of that name.
func newCluster(t *testing.T, setup string, topics []string) cluster {
	postgres, err := testenv.StartPostgres(t.Context(), "wal_level=logical")
	require.NoError(t, err)
	t.Cleanup(postgres.Close)
	c := cluster{database: open(t, postgres.NewOutbox(t)), kafka: testenv.SharedKafka(t)}
	require.False(t, c.kafka.StandIn(), "the comparison needs Apache Kafka")
	c.exec(setup)
	for _, topic := range topics {
		require.NoError(t, c.kafka.AddTopic(t.Context(), topic, partitions, nil))
	}
	c.connect, err = testenv.StartDebezium(t.Context(), postgres, c.conn.Config().Database, c.kafka)
	require.NoError(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(c.connect.Log())
		}
		c.connect.Close()
	})
	return c
}

// rest calls Kafka Connect at a path below /connectors/.
func (c cluster) rest(method, path string, body []byte) []byte {
	request, err := http.NewRequestWithContext(c.Context(), method, "http://"+c.connect.Addr()+"/connectors/"+path, bytes.NewReader(body))
	require.NoError(c, err)
	request.Header.Set("Content-Type", "application/json")
	response, err := (&http.Client{Timeout: patience}).Do(request)
	require.NoError(c, err)
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	require.NoError(c, err)
	require.Less(c, response.StatusCode, http.StatusMultipleChoices, "%s %s: %s", method, path, answer)
	return answer
}

// addConnector reads the table of the connector's name, into the topic of that name.
func (c cluster) addConnector(name string, changes map[string]string) {
	var settings map[string]string
	require.NoError(c, json.Unmarshal(c.rest(http.MethodGet, "outbox/config", nil), &settings))
	for _, setting := range []string{"name", "slot.name", "publication.name", "topic.prefix", "transforms.outbox.route.topic.replacement"} {
		settings[setting] = name
	}
	settings["table.include.list"] = "public." + name
	maps.Copy(settings, changes)
	body, err := json.Marshal(settings)
	require.NoError(c, err)
	c.rest(http.MethodPut, name+"/config", body)
}

func (c cluster) await(what string, check func(*assert.CollectT)) {
	c.Helper()
	require.EventuallyWithT(c, check, patience, 200*time.Millisecond, "waiting for %s", what)
}

func (c cluster) awaitSQL(condition string, args ...any) {
	c.Helper()
	c.await(condition, func(t *assert.CollectT) {
		var met bool
		require.NoError(t, c.conn.QueryRow(c.Context(), "SELECT "+condition, args...).Scan(&met))
		assert.True(t, met)
	})
}

func (c cluster) awaitRecords(want int, topics []string) {
	client, err := kgo.NewClient(kgo.SeedBrokers(c.kafka.Addr()))
	require.NoError(c, err)
	defer client.Close()
	c.await(fmt.Sprint(want, " records"), func(t *assert.CollectT) {
		ends, err := kadm.NewClient(client).ListEndOffsets(c.Context(), topics...)
		require.NoError(t, errors.Join(err, ends.Error()))
		got := 0
		ends.Each(func(end kadm.ListedOffset) { got += int(end.Offset) })
		assert.GreaterOrEqual(t, got, want)
	})
}

func (c cluster) relay(args ...string) *exec.Cmd {
	cmd := exec.Command(testenv.RelayBinary(c), args...)
	cmd.Env = []string{
		"RELAY_DATABASE_URL=" + c.conn.Config().ConnString(), "RELAY_HTTP_ADDR=127.0.0.1:0",
		"RELAY_SINK=kafka", "RELAY_KAFKA_BROKERS=" + c.kafka.Addr(),
	}
	return cmd
}

func (c cluster) output(cmd *exec.Cmd) []byte {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(c, err, stderr.String())
	return out
}

// adopt gives the command the running connector's own configuration, and applies what it prints.
func (c cluster) adopt(name string) {
	file := c.TempDir() + "/connector.json"
	require.NoError(c, os.WriteFile(file, c.rest(http.MethodGet, name+"/config", nil), 0o600))
	c.exec(string(c.output(c.relay("adopt-debezium", "--table", "public."+name, "--connector", file))))
}

func (c cluster) startRelay() {
	workspace, err := testenv.NewWorkspace("relay")
	require.NoError(c, err)
	c.Cleanup(workspace.Close)
	_, err = workspace.Spawn("relay", c.relay("run"))
	require.NoError(c, err)
}

// record keeps null apart from empty.
type record struct {
	Topic      string
	Partition  int
	Key, Value []byte
	Headers    map[string][]byte
}

// dump reads all of Kafka with the Java client.
func (c cluster) dump() (records []record) {
	ctx, cancel := context.WithTimeout(c.Context(), patience)
	defer cancel()
	java := exec.CommandContext(ctx, "java", "-XX:TieredStopAtLevel=1", "-cp", c.kafka.ClassPath(), "testdata/Dump.java", c.kafka.Addr())
	for line := range bytes.Lines(c.output(java)) {
		var r record
		require.NoError(c, json.Unmarshal(line, &r), "%s", line)
		records = append(records, r)
	}
	return records
}
