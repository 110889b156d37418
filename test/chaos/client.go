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

// client is a relay or a consumer, over all its lives.
type client struct {
	name      string
	program   string
	args, env []string
	readyURL  string // relays only
	workspace *testenv.Workspace

	*testenv.Process
	failures []error // ends that the schedule did not ask for
}

// newClient makes the first clients relays, and the rest consumers.
func (r *run) newClient(i int) (*client, error) {
	var addresses []string
	for node := range nodes { // each prefers another node
		addresses = append(addresses, r.cluster.address(r.brokerLinks[i][(i+node)%nodes]))
	}
	brokers := strings.Join(addresses, ",")
	database := strings.Replace(r.databaseURL, r.postgres.Addr(), r.databaseLinks[i].Addr(), 1)
	c := &client{name: clientName(i), workspace: r.workspace}
	if i >= relays {
		c.program = filepath.Join(r.binaries, "consumer")
		c.args = []string{"-database", database, "-sink", r.sink, "-brokers", brokers, "-source", r.name, "-journal", r.journal()}
		c.env = []string{"GOMAXPROCS=1"} // fewer wake-ups, on a machine that runs everything
		return c, nil
	}
	port, err := testenv.FreePort()
	address := fmt.Sprint("127.0.0.1:", port)
	c.program, c.args, c.readyURL = filepath.Join(r.binaries, "relay"), []string{"run"}, "http://"+address+"/readyz"
	c.env = []string{
		"RELAY_DATABASE_URL=" + database,
		"RELAY_SINK=" + r.sink,
		r.cluster.variable() + "=" + brokers,
		"RELAY_HTTP_ADDR=" + address,
		fmt.Sprint("RELAY_WORKERS=", relayWorkers),
		fmt.Sprint("RELAY_BATCH_SIZE=", batchSize),
		fmt.Sprint("RELAY_CLAIM_TIMEOUT=", claimTimeout),
		"RELAY_MAX_ATTEMPTS=3", "RELAY_RETRY_MIN=100ms", "RELAY_RETRY_MAX=2s",
	}
	return c, err
}

func clientName(i int) string {
	if i < relays {
		return fmt.Sprint("relay-", i)
	}
	return fmt.Sprint("consumer-", i-relays)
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
