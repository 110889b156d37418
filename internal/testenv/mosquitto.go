package testenv

import (
	"context"
	"fmt"
	"net"
	"os/exec"
	"os/user"
	"testing"
)

var mosquittoProgram = program{
	name: "mosquitto", dirs: append(homebrew("mosquitto/sbin"), "/usr/sbin"),
	apt: "mosquitto", services: []string{"mosquitto"}, brew: "mosquitto",
}

// Mosquitto is an MQTT broker that lets anyone in, and queues without bound
// for a slow subscriber.
type Mosquitto struct{ server }

var sharedMosquitto = shared(StartMosquitto)

// SharedMosquitto returns the test binary's own broker.
func SharedMosquitto(t testing.TB) *Mosquitto {
	t.Helper()
	return sharedMosquitto(t)
}

// StartMosquitto starts a new broker, with confLines after its one listener.
func StartMosquitto(ctx context.Context, confLines ...string) (*Mosquitto, error) {
	m := &Mosquitto{}
	err := m.launch(ctx, "mosquitto", func(context.Context) error {
		// Under root it would switch to a user who cannot read the test's files.
		me, err := user.Current()
		if err != nil {
			return err
		}
		m.command = func() *exec.Cmd { return exec.Command(mosquittoProgram.find(), "-c", "mosquitto.conf") }
		m.probe = m.accepts
		return m.workspace.writeLines("mosquitto.conf", append([]string{
			"user " + me.Username, "max_queued_messages 0", "set_tcp_nodelay true",
			fmt.Sprintf("listener %d 127.0.0.1", m.port), "allow_anonymous true",
		}, confLines...)...)
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

// URL returns the address for clients without TLS.
func (m *Mosquitto) URL() string { return "mqtt://" + m.Addr() }

// accepts is the probe for a server that listens only once it is ready.
func (s *server) accepts(ctx context.Context) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", s.Addr())
	if err != nil {
		return err
	}
	return conn.Close()
}
