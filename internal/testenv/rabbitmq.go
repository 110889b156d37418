package testenv

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"
)

// RabbitMQ is a RabbitMQ node with the user guest, password guest.
type RabbitMQ struct {
	server
	binDir         string
	env            []string
	managementPort int
}

var sharedRabbitMQ = shared(StartRabbitMQ)

// SharedRabbitMQ returns the test binary's own node. A test that stops, kills
// or blocks a node starts another with StartRabbitMQ.
func SharedRabbitMQ(t testing.TB) *RabbitMQ {
	t.Helper()
	return sharedRabbitMQ(t)
}

// StartRabbitMQ starts a new node, with confLines at the end of its rabbitmq.conf.
func StartRabbitMQ(ctx context.Context, confLines ...string) (*RabbitMQ, error) {
	epmdPort, err := FreePort()
	if err != nil {
		return nil, err
	}
	return startRabbitMQNode(ctx, erlangNode{name: "rabbit@localhost", cookie: rand.Text(), schedulers: "2:2", epmdPort: epmdPort, runsEpmd: true}, confLines)
}

// erlangNode is what differs in a node of a cluster, which shares a cookie and a port mapper.
type erlangNode struct {
	name, cookie string
	schedulers   string
	epmdPort     int
	runsEpmd     bool
}

func startRabbitMQNode(ctx context.Context, node erlangNode, confLines []string) (*RabbitMQ, error) {
	r := &RabbitMQ{}
	if err := r.launch(ctx, "rabbitmq", func(context.Context) error { return r.prepare(node, confLines) }); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *RabbitMQ) prepare(node erlangNode, confLines []string) error {
	var distPort int
	if err := freePorts(&distPort, &r.managementPort); err != nil {
		return err
	}
	w, epmd := r.workspace, epmdProgram.find()
	r.binDir = filepath.Dir(rabbitmqProgram.find())
	r.env = []string{
		"PATH=" + filepath.Dir(epmd) + ":" + os.Getenv("PATH"),
		"HOME=" + w.Dir(),
		"LANG=C.UTF-8",
		"ERL_EPMD_PORT=" + strconv.Itoa(node.epmdPort),
		"ERL_EPMD_ADDRESS=127.0.0.1",
		// Every Erlang program gets these: few threads, no spinning, loopback only.
		"ERL_AFLAGS=+S " + node.schedulers + " +SDcpu 1:1 +sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
		"RABBITMQ_SERVER_ERL_ARGS=-noinput",
		"RABBITMQ_ALLOW_INPUT=true", // the start script then becomes the node instead of its parent
		"RABBITMQ_NODENAME=" + node.name,
		"RABBITMQ_DIST_PORT=" + strconv.Itoa(distPort),
		"RABBITMQ_CTL_DIST_PORT_MIN=0",
		"RABBITMQ_CTL_DIST_PORT_MAX=0",
		"RABBITMQ_CONF_ENV_FILE=" + w.path("rabbitmq-env.conf"),
		"RABBITMQ_CONFIG_FILE=" + w.path("rabbitmq.conf"),
		"RABBITMQ_CONFIG_FILES=" + w.path("conf.d"),
		"RABBITMQ_ADVANCED_CONFIG_FILE=" + w.path("advanced.config"),
		"RABBITMQ_ENABLED_PLUGINS_FILE=" + w.path("enabled_plugins"),
		"RABBITMQ_MNESIA_BASE=" + w.path("data"),
		"RABBITMQ_LOG_BASE=" + w.Dir(),
		"RABBITMQ_LOGS=-",
	}
	conf := append([]string{
		"listeners.tcp.default = " + r.Addr(),
		"distribution.listener.interface = 127.0.0.1",
		"management.tcp.ip = 127.0.0.1",
		"management.tcp.port = " + strconv.Itoa(r.managementPort),
		"management_agent.disable_metrics_collector = true",
	}, confLines...)
	if err := errors.Join(
		w.writeLines("rabbitmq.conf", conf...),
		w.writeLines("enabled_plugins", "[rabbitmq_management,rabbitmq_consistent_hash_exchange]."),
		w.writeLines(".erlang.cookie", node.cookie),
	); err != nil {
		return err
	}
	r.command = func() *exec.Cmd { return r.script("rabbitmq-server") }
	r.probe = r.ping
	if !node.runsEpmd {
		return nil
	}

	// Left to itself, Erlang starts a port mapper that outlives the node.
	_, err := w.Spawn("epmd", exec.Command(epmd, "-address", "127.0.0.1", "-port", strconv.Itoa(node.epmdPort)))
	return err
}

func (r *RabbitMQ) script(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(r.binDir, name), args...)
	cmd.Env = r.env
	return cmd
}

func (r *RabbitMQ) ping(ctx context.Context) error {
	if _, err := r.API(ctx, http.MethodGet, "whoami", ""); err != nil {
		return err
	}
	conn, err := amqp.Dial(r.URL())
	if err != nil {
		return err
	}
	return conn.Close()
}

// URL returns the URL of the default virtual host.
func (r *RabbitMQ) URL() string { return "amqp://guest:guest@" + r.Addr() + "/" }

// NewVhost returns the URL of a new virtual host.
func (r *RabbitMQ) NewVhost(t testing.TB) string {
	t.Helper()
	name := uniqueName("test")
	_, err := r.API(context.Background(), http.MethodPut, "vhosts/"+name, "{}")
	require.NoError(t, err)
	_, err = r.API(context.Background(), http.MethodPut, "permissions/"+name+"/guest", `{"configure":".*","write":".*","read":".*"}`)
	require.NoError(t, err)
	return r.URL() + name
}

// API calls the management API at a path below /api/, which costs far less than Ctl.
func (r *RabbitMQ) API(ctx context.Context, method, path, body string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, "http://"+loopback(r.managementPort)+"/api/"+path, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	request.Close = true // an idle connection would not survive a restart
	request.SetBasicAuth("guest", "guest")
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	answer, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("%s %s: %s: %s", method, path, response.Status, answer)
	}
	return string(answer), err
}

// SyncTopology writes the declared queues, exchanges and bindings to disk. Mnesia
// can answer a declaration first, and a Kill soon after would then undo it.
func (r *RabbitMQ) SyncTopology(ctx context.Context) error {
	// A node that keeps them in Khepri has no Mnesia running, and needs no sync.
	_, err := r.Ctl(ctx, "eval", "case mnesia:system_info(is_running) of yes -> ok = mnesia:sync_log(); _ -> ok end.")
	return err
}

// Ctl runs rabbitmqctl against the node and returns what it printed.
func (r *RabbitMQ) Ctl(ctx context.Context, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	process, err := r.workspace.Spawn(uniqueName("rabbitmqctl"), r.script("rabbitmqctl", args...))
	if err != nil {
		return "", err
	}
	err = errors.Join(process.Wait(ctx), process.Kill())
	return process.Log(), err
}
