// Package testenv installs, starts, kills and restarts the real servers that
// tests, the demo, fault runs and benchmarks use. Servers listen on loopback,
// keep their data in a temporary folder, and vanish with the program that
// started them, however it ends.
package testenv

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	// patience bounds each wait for a server. It is generous because many
	// servers may be starting on few cores.
	patience = 3 * time.Minute
	// installPatience bounds a download or a build.
	installPatience = 15 * time.Minute
)

// Main runs a package's tests, stops the shared servers and exits. Call it from TestMain.
func Main(m *testing.M) {
	code := m.Run()
	CloseShared()
	os.Exit(code)
}

var atExit struct {
	sync.Mutex
	closers []func()
}

// CloseShared removes the shared servers and the built binaries. It is for a
// TestMain that cannot call Main.
func CloseShared() {
	atExit.Lock()
	defer atExit.Unlock()
	for _, closer := range atExit.closers {
		closer()
	}
	atExit.closers = nil
}

// shared makes a function that starts something on first use and keeps it until CloseShared.
func shared[T interface{ Close() }](start func(context.Context, ...string) (T, error), args ...string) func(testing.TB) T {
	once := sync.OnceValues(func() (T, error) {
		started, err := start(context.Background(), args...)
		if err == nil {
			atExit.Lock()
			defer atExit.Unlock()
			atExit.closers = append(atExit.closers, started.Close)
		}
		return started, err
	})
	return func(t testing.TB) T {
		t.Helper()
		started, err := once()
		require.NoError(t, err)
		return started
	}
}

var names atomic.Int64

func uniqueName(prefix string) string {
	return fmt.Sprintf("%s_%d", prefix, names.Add(1))
}

// Module is the import path of the project.
const Module = "github.com/outboxrelay/outbox-relay"

// Build compiles the project's main packages, such as "cmd/relay", into a new
// workspace. Each binary has the name of its folder.
func Build(ctx context.Context, packages ...string) (*Workspace, error) {
	ctx, cancel := context.WithTimeout(ctx, installPatience)
	defer cancel()
	// A nested module has other versions of the dependencies, or lacks them.
	root, err := exec.CommandContext(ctx, "go", "list", "-m", "-f", "{{.Dir}}", Module).Output()
	if err != nil {
		return nil, err
	}
	w, err := NewWorkspace("bin")
	if err != nil {
		return nil, err
	}
	args := []string{"-C", strings.TrimSpace(string(root)), "build", "-buildvcs=false", "-ldflags=-w", "-o", w.Dir()}
	for _, pkg := range packages {
		args = append(args, Module+"/"+pkg)
	}
	// The compiler and its scratch files belong to the workspace, so an interrupted build leaves nothing.
	build := exec.Command("go", args...)
	build.Env = append(os.Environ(), "GOTMPDIR="+w.Dir(), "CGO_ENABLED=0")
	if err := w.run(ctx, "build", build); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

var sharedRelay = shared(Build, "cmd/relay")

// RelayBinary returns the path of the relay command, built once per test binary.
func RelayBinary(t testing.TB) string {
	t.Helper()
	return filepath.Join(sharedRelay(t).Dir(), "relay")
}
