package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const (
	relayWorkers, batchSize = 2, 100
	// A fault may cost what all relays have in flight, and one more try of it.
	duplicatesPerFault = 2 * relays * relayWorkers * batchSize
	// Some faults outlast it, so that a relay wakes up to find its lanes gone.
	claimTimeout = 8 * time.Second
)

// roles say which of the clients play each part. Consumers are Go programs on the
// broker. Receivers get a copy of the same stream, which workers take from the inbox.
var roles = map[target]struct{ first, count int }{
	aRelay: {0, relays}, aConsumer: {relays, consumers}, aReceiver: {relays + consumers, receivers}, aWorker: {clients - workers, workers},
}

func roleOf(i int) target {
	for role, members := range roles {
		if i >= members.first && i < members.first+members.count {
			return role
		}
	}
	return ""
}

// client is one program, over all its lives.
type client struct {
	name      string
	program   string
	args, env []string
	readyURL  string // relays and receivers only
	workspace *testenv.Workspace

	*testenv.Process
	failures []error // ends that the schedule did not ask for
}

func (r *run) newClient(i int) (*client, error) {
	var addresses []string
	for node := range nodes { // each prefers another node
		addresses = append(addresses, r.cluster.address(r.brokerLinks[i][(i+node)%nodes]))
	}
	brokers := strings.Join(addresses, ",")
	database := strings.Replace(r.databaseURL, r.postgres.Addr(), r.databaseLinks[i].Addr(), 1)
	c := &client{name: clientName(i), workspace: r.workspace}
	oneThread := []string{"GOMAXPROCS=1"} // fewer wake-ups, on a machine that runs everything
	switch roleOf(i) {
	case aConsumer:
		c.program, c.env = filepath.Join(r.binaries, "consumer"), oneThread
		c.args = []string{"-database", database, "-sink", r.sink, "-brokers", brokers, "-source", r.name, "-journal", r.journal()}
		return c, nil
	case aWorker:
		c.program, c.args, c.env = filepath.Join(r.binaries, "worker"), []string{database}, oneThread
		return c, nil
	case aReceiver:
		c.args, c.env = []string{"receive"}, append(oneThread, "RELAY_SOURCE="+r.sink, "RELAY_CONSUMER=workers")
		if r.sink == "kafka" {
			c.env = append(c.env, "RELAY_KAFKA_TOPICS="+r.name, "RELAY_KAFKA_GROUP="+r.receivedName())
		} else {
			c.env = append(c.env, "RELAY_RABBITMQ_QUEUE="+r.receivedName())
		}
	default:
		c.args, c.env = []string{"run"}, []string{
			"RELAY_SINK=" + r.sink,
			fmt.Sprint("RELAY_WORKERS=", relayWorkers),
			fmt.Sprint("RELAY_BATCH_SIZE=", batchSize),
			fmt.Sprint("RELAY_CLAIM_TIMEOUT=", claimTimeout),
			"RELAY_MAX_ATTEMPTS=3", "RELAY_RETRY_MIN=100ms", "RELAY_RETRY_MAX=2s",
		}
		if r.onceFaults > 0 {
			c.env = append(c.env, "RELAY_KAFKA_TRANSACTIONS=true", "RELAY_KAFKA_TRANSACTIONAL_ID=chaos")
		}
		if r.tenantCount > 0 {
			c.env = append(c.env, "RELAY_DATABASES="+r.name+"*", "RELAY_SCHEMA=outbox*", fmt.Sprint("RELAY_MAX_CONNECTIONS=", tenantConnections))
		}
	}
	port, err := testenv.FreePort()
	address := fmt.Sprint("127.0.0.1:", port)
	c.program, c.readyURL = filepath.Join(r.binaries, "relay"), "http://"+address+"/readyz"
	c.env = append(c.env, "RELAY_DATABASE_URL="+database, r.cluster.variable()+"="+brokers, "RELAY_HTTP_ADDR="+address)
	return c, err
}

func clientName(i int) string {
	role := roleOf(i)
	return fmt.Sprint(strings.TrimPrefix(string(role), "a "), "-", i-roles[role].first)
}

func (c *client) Start(context.Context) (err error) {
	cmd := exec.Command(c.program, c.args...)
	cmd.Env = c.env
	c.Process, err = c.workspace.Spawn(c.name, cmd)
	return err
}

func (c *client) Kill() error {
	c.noteEarlyEnd()
	return c.Process.Kill()
}

// Stop demands a clean exit.
func (c *client) Stop() error {
	if c.noteEarlyEnd() {
		return nil
	}
	if err := errors.Join(c.Process.Stop(syscall.SIGTERM), c.Process.Kill(), c.Wait(context.Background())); err != nil {
		c.failures = append(c.failures, fmt.Errorf("%s did not stop cleanly: %w", c.name, err))
	}
	return nil
}

func (c *client) noteEarlyEnd() bool {
	select {
	case <-c.Done():
		c.failures = append(c.failures, errors.Join(errors.New(c.name+" ended by itself"), c.Wait(context.Background())))
		return true
	default:
		return false
	}
}

func (c *client) ready(ctx context.Context) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.readyURL, nil)
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s is not ready: %s", c.name, response.Status)
	}
	return nil
}
