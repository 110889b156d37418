package testenv

import (
	"context"
	"os/exec"
	"testing"
)

var natsProgram = program{
	name: "nats-server", dirs: append(homebrew("nats-server/bin"), "/usr/sbin"),
	apt: "nats-server", services: []string{"nats-server"}, brew: "nats-server",
}

// NATS is a nats-server.
type NATS struct{ server }

// JetStream is the line of settings that turns JetStream on.
const JetStream = "jetstream { store_dir: data }"

var sharedNATS = shared(StartNATS, JetStream)

// SharedNATS returns the test binary's own server, which has JetStream and lets anyone in.
func SharedNATS(t testing.TB) *NATS {
	t.Helper()
	return sharedNATS(t)
}

// StartNATS starts a new server with confLines as its settings.
func StartNATS(ctx context.Context, confLines ...string) (*NATS, error) {
	n := &NATS{}
	err := n.launch(ctx, "nats", func(context.Context) error {
		n.command = func() *exec.Cmd { return exec.Command(natsProgram.find(), "-c", "nats.conf") }
		n.probe = n.accepts
		return n.Configure(confLines...)
	})
	if err != nil {
		return nil, err
	}
	return n, nil
}

// Configure replaces the settings that the next start reads.
func (n *NATS) Configure(confLines ...string) error {
	return n.workspace.writeLines("nats.conf", append([]string{"listen: " + n.Addr()}, confLines...)...)
}

// URL returns the address for clients.
func (n *NATS) URL() string { return "nats://" + n.Addr() }
