package main

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type output struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer.String()
}

// process is the real binary, with no environment but what the test gives it.
type process struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr output
}

func start(t *testing.T, args string, env ...string) *process {
	binary := testenv.RelayBinary(t)
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	p := &process{t: t, cmd: exec.CommandContext(ctx, binary, strings.Fields(args)...)}
	p.cmd.Env = append([]string{"RELAY_HTTP_ADDR=127.0.0.1:0", "RELAY_POLL_INTERVAL=50ms"}, env...)
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	require.NoError(t, p.cmd.Start())
	t.Cleanup(func() {
		cancel()
		_ = p.cmd.Wait()
		if t.Failed() {
			t.Logf("relay %s:\n%s", args, &p.stderr)
		}
	})
	return p
}

func (p *process) exits(status int) *process {
	p.t.Helper()
	_ = p.cmd.Wait()
	require.Equal(p.t, status, p.cmd.ProcessState.ExitCode())
	return p
}

func (p *process) signal(signal os.Signal) *process {
	require.NoError(p.t, p.cmd.Process.Signal(signal))
	return p
}

func eventually(t *testing.T, want string, get func() string) {
	t.Helper()
	require.EventuallyWithT(t, func(c *assert.CollectT) { assert.Contains(c, get(), want) }, time.Minute, 20*time.Millisecond)
}

// get returns the status line and body at a path, or the error.
func (p *process) get(path string) string {
	addr := regexp.MustCompile(`addr\W+([\d.:]+)`).FindStringSubmatch(p.stderr.String())
	if addr == nil {
		return "not listening yet"
	}
	response, err := (&http.Client{Timeout: time.Minute}).Get("http://" + addr[1] + path)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return response.Status + " " + string(body)
}

func (p *process) serves(path, want string) {
	p.t.Helper()
	eventually(p.t, want, func() string { return p.get(path) })
}

// query runs statements on a new connection and returns their last value.
func query(t *testing.T, url, sql string) (last string, err error) {
	conn, err := pgx.Connect(t.Context(), url)
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close(t.Context()) }()
	results, err := conn.PgConn().Exec(t.Context(), sql).ReadAll()
	for _, result := range results {
		for _, row := range result.Rows {
			last = string(row[0])
		}
	}
	return last, err
}

func mustQuery(t *testing.T, url, sql string) string {
	t.Helper()
	last, err := query(t, url, sql)
	require.NoError(t, err, sql)
	return last
}
