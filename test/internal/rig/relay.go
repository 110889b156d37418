package rig

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// Relay is one run of the relay command.
type Relay struct {
	*testenv.Process
	t    *testing.T
	Role string // tells its connections from the others'
	addr string
}

// Start runs a relay. Settings have the form NAME=value, and replace the rig's own.
func (r *Rig) Start(settings ...string) *Relay {
	r.T.Helper()
	return r.Prepare(settings...)()
}

// StartReceiver runs `relay receive` on the rig's database, for a consumer named after the topic.
// It is not among the rig's Relays.
func (r *Rig) StartReceiver(settings ...string) *Relay {
	r.T.Helper()
	p := r.prepare("receive", r.DatabaseURL, slices.Concat([]string{"RELAY_CONSUMER=" + r.Topic}, settings))()
	r.Relays = r.Relays[:len(r.Relays)-1]
	return p
}

// StartVia is Start with a proxy or pooler on the way to Postgres.
func (r *Rig) StartVia(addr string, settings ...string) *Relay {
	r.T.Helper()
	return r.prepare("run", testenv.Via(r.DatabaseURL, addr), settings)()
}

// Prepare does the part of start that needs Postgres, and returns the rest.
func (r *Rig) Prepare(settings ...string) func() *Relay {
	r.T.Helper()
	return r.prepare("run", r.DatabaseURL, settings)
}

func (r *Rig) prepare(command, databaseURL string, settings []string) func() *Relay {
	r.T.Helper()
	port, err := testenv.FreePort()
	require.NoError(r.T, err)
	p := &Relay{t: r.T, Role: fmt.Sprint("relay_", port), addr: fmt.Sprint("127.0.0.1:", port)}
	r.Exec("CREATE ROLE " + p.Role + " LOGIN SUPERUSER")
	database, err := url.Parse(databaseURL)
	require.NoError(r.T, err)
	database.User = url.User(p.Role)
	cmd := exec.Command(r.binary, command)
	if r.MemoryCap > 0 {
		// Threads' stacks count as data, so they are made small.
		cmd = exec.Command("sh", "-c", fmt.Sprintf(`ulimit -s 512 && ulimit -d %d && exec "$0" "$1"`, r.MemoryCap/KiB), r.binary, command)
	}
	cmd.Env = slices.Concat(r.Broker.Env(),
		[]string{"RELAY_DATABASE_URL=" + database.String(), "RELAY_HTTP_ADDR=" + p.addr}, settings)
	return func() *Relay {
		p.Process, err = r.workspace.Spawn(p.Role, cmd)
		require.NoError(r.T, err)
		r.Relays = append(r.Relays, p)
		return p
	}
}

// AwaitCleanExit waits for exit status 0.
func (p *Relay) AwaitCleanExit() {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), Patience)
	defer cancel()
	require.NoError(p.t, p.Wait(ctx))
}

// RequireRunning fails the test if the relay has exited.
func (p *Relay) RequireRunning() {
	p.t.Helper()
	select {
	case <-p.Done():
		require.FailNow(p.t, "the relay exited by itself", p.Log())
	default:
	}
}

// URL is the address of a path.
func (p *Relay) URL(path string) string { return "http://" + p.addr + path }

// Get waits for the relay to listen.
func (p *Relay) Get(path string) (status int, body string) {
	p.t.Helper()
	Await(p.t, "an answer on "+path, func() bool {
		p.RequireRunning()
		response, err := (&http.Client{Timeout: Patience}).Get(p.URL(path))
		if err != nil {
			return false
		}
		defer response.Body.Close()
		text, err := io.ReadAll(response.Body)
		status, body = response.StatusCode, string(text)
		return err == nil
	})
	return status, body
}

// OK reports whether a route answers 200.
func (p *Relay) OK(path string) bool {
	p.t.Helper()
	status, _ := p.Get(path)
	return status == http.StatusOK
}

// AwaitReady waits until /readyz passes.
func (p *Relay) AwaitReady() {
	p.t.Helper()
	Await(p.t, "the relay to be ready", func() bool { return p.OK("/readyz") })
}

// AwaitUnready waits until /readyz fails for a reason that matches the pattern.
func (p *Relay) AwaitUnready(pattern string) {
	p.t.Helper()
	reason := regexp.MustCompile(pattern)
	Await(p.t, "/readyz to fail with "+pattern, func() bool {
		status, body := p.Get("/readyz")
		return status == http.StatusServiceUnavailable && reason.MatchString(body)
	})
}

// Metric adds up the series of one name that have all the labels. It requires at least one.
func (p *Relay) Metric(name string, labels ...string) (sum float64) {
	p.t.Helper()
	_, page := p.Get("/metrics")
	found := false
	for _, series := range regexp.MustCompile(`(?m)^`+name+`(\{.*\})? (\S+)$`).FindAllStringSubmatch(page, -1) {
		if !slices.ContainsFunc(labels, func(label string) bool { return !strings.Contains(series[1], label) }) {
			n, err := strconv.ParseFloat(series[2], 64)
			require.NoError(p.t, err)
			sum, found = sum+n, true
		}
	}
	require.True(p.t, found, "no series %s %v", name, labels)
	return sum
}

// AwaitMetric waits until Metric has the value.
func (p *Relay) AwaitMetric(want float64, name string, labels ...string) {
	p.t.Helper()
	Await(p.t, fmt.Sprint(name, labels, " to be ", want), func() bool { return p.Metric(name, labels...) == want })
}

// PeakMemory returns the most bytes that the process has held so far. It skips
// the rest of the test where the system does not tell.
func (p *Relay) PeakMemory() int {
	p.t.Helper()
	if runtime.GOOS != "linux" {
		p.t.Skip("peak memory is known only on Linux")
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid()))
	require.NoError(p.t, err)
	peak := regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status)
	require.NotNil(p.t, peak)
	peakKiB, err := strconv.Atoi(string(peak[1]))
	require.NoError(p.t, err)
	return peakKiB * KiB
}

// AwaitLog waits until the relay has printed the text.
func (p *Relay) AwaitLog(text string) {
	p.t.Helper()
	Await(p.t, "the relay to log "+text, func() bool { p.RequireRunning(); return strings.Contains(p.Log(), text) })
}

// Command runs another command with the rig's settings and the given ones, and returns all that it printed.
func (r *Rig) Command(settings []string, args ...string) string {
	r.T.Helper()
	ctx, cancel := context.WithTimeout(r.T.Context(), Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, r.binary, args...)
	cmd.Env = slices.Concat(r.Broker.Env(), []string{"RELAY_DATABASE_URL=" + r.DatabaseURL}, settings)
	out, _ := cmd.CombinedOutput() // many commands exit with what they found
	return string(out)
}
