package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// relay is one run of the relay command.
type relay struct {
	*testenv.Process
	t    *testing.T
	name string // also its role, which tells its connections from the others'
	addr string
}

// start runs a relay. Settings have the form NAME=value, and replace the rig's own.
func (r *rig) start(settings ...string) *relay {
	r.t.Helper()
	return r.prepare(settings...)()
}

// prepare does the part of start that needs Postgres, and returns the rest.
func (r *rig) prepare(settings ...string) func() *relay {
	r.t.Helper()
	port, err := testenv.FreePort()
	require.NoError(r.t, err)
	p := &relay{t: r.t, name: fmt.Sprint("relay_", port), addr: fmt.Sprint("127.0.0.1:", port)}
	r.exec("CREATE ROLE " + p.name + " LOGIN SUPERUSER")
	database, err := url.Parse(r.databaseURL)
	require.NoError(r.t, err)
	database.User = url.User(p.name)
	cmd := exec.Command(r.binary, "run")
	cmd.Env = slices.Concat(r.broker.Env(),
		[]string{"RELAY_DATABASE_URL=" + database.String(), "RELAY_HTTP_ADDR=" + p.addr}, settings)
	return func() *relay {
		p.Process, err = r.workspace.Spawn(p.name, cmd)
		require.NoError(r.t, err)
		r.relays = append(r.relays, p)
		return p
	}
}

func (p *relay) awaitCleanExit() {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), patience)
	defer cancel()
	require.NoError(p.t, p.Wait(ctx))
}

func (p *relay) requireRunning() {
	p.t.Helper()
	select {
	case <-p.Done():
		require.FailNow(p.t, "the relay exited by itself", p.Log())
	default:
	}
}

// get waits for the relay to listen.
func (p *relay) get(path string) (status int, body string) {
	p.t.Helper()
	await(p.t, "an answer on "+path, func() bool {
		p.requireRunning()
		response, err := (&http.Client{Timeout: patience}).Get("http://" + p.addr + path)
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

func (p *relay) ok(path string) bool {
	p.t.Helper()
	status, _ := p.get(path)
	return status == http.StatusOK
}

func (p *relay) awaitReady() {
	p.t.Helper()
	await(p.t, "the relay to be ready", func() bool { return p.ok("/readyz") })
}

// awaitUnready waits until /readyz fails for a reason that matches the pattern.
func (p *relay) awaitUnready(pattern string) {
	p.t.Helper()
	reason := regexp.MustCompile(pattern)
	await(p.t, "/readyz to fail with "+pattern, func() bool {
		status, body := p.get("/readyz")
		return status == http.StatusServiceUnavailable && reason.MatchString(body)
	})
}

// metric adds up the series of one name that have all the labels. It requires at least one.
func (p *relay) metric(name string, labels ...string) (sum float64) {
	p.t.Helper()
	_, page := p.get("/metrics")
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

func (p *relay) awaitMetric(want float64, name string, labels ...string) {
	p.t.Helper()
	await(p.t, fmt.Sprint(name, labels, " to be ", want), func() bool { return p.metric(name, labels...) == want })
}
