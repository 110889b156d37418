package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// startRelay runs the binary with its defaults, and returns its HTTP address.
func (t *trial) startRelay(settings ...string) (addr string, err error) {
	port, err := testenv.FreePort()
	if err != nil {
		return "", err
	}
	addr = fmt.Sprint("127.0.0.1:", port)
	cmd := exec.Command(t.build.binary, "run")
	cmd.Env = slices.Concat(
		[]string{"RELAY_DATABASE_URL=" + t.databaseURL(), "RELAY_SINK=" + string(t.scenario.broker), "RELAY_HTTP_ADDR=" + addr},
		t.broker.relaySettings(t.scenario.far), t.build.env, settings)
	process, err := t.spawn(fmt.Sprint("relay-", len(t.relays)), cmd)
	if err == nil {
		t.relays = append(t.relays, process)
	}
	return addr, err
}

// spawn starts one of the contender's processes. If it crashes, the trial fails.
func (t *trial) spawn(name string, cmd *exec.Cmd) (*testenv.Process, error) {
	process, err := t.workspace.Spawn(name, cmd)
	if err != nil {
		return nil, err
	}
	t.watch(process.Pid())
	go func() {
		if err := process.Wait(context.Background()); err != nil {
			t.fail(err)
		}
	}()
	return process, nil
}

// readyRelay gives the trial an empty outbox with a relay that is ready to send.
func (t *trial) readyRelay(ctx context.Context, settings ...string) error {
	if err := t.copyDatabase(ctx, t.build.empty); err != nil {
		return err
	}
	return t.addReadyRelay(ctx, settings...)
}

func (t *trial) addReadyRelay(ctx context.Context, settings ...string) error {
	addr, err := t.startRelay(settings...)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+addr+"/readyz", nil)
	if err != nil {
		return err
	}
	for {
		if response, err := http.DefaultClient.Do(request); err == nil {
			_ = response.Body.Close()
			if response.StatusCode == http.StatusOK {
				return nil
			}
		}
		if err := wait.For(ctx, watchInterval); err != nil {
			return fmt.Errorf("wait for the relay: %w", err)
		}
	}
}

// stopRelays lets the relays mark what they have sent, and passes on their first warnings.
func (t *trial) stopRelays() (err error) {
	for _, relay := range t.relays {
		err = errors.Join(err, relay.Stop(syscall.SIGTERM))
		shown := 0
		for line := range strings.Lines(relay.Log()) {
			if shown < 5 && (strings.Contains(line, "WARN") || strings.Contains(line, "ERROR")) {
				shown++
				log.Print("the relay said: ", line)
			}
		}
	}
	t.relays = nil
	return err
}
