package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// edit replaces one piece of one source file, in a build alone.
type edit struct{ file, old, new string }

func (e *edit) apply(root string) ([]byte, error) {
	source, err := os.ReadFile(filepath.Join(root, e.file))
	if err != nil {
		return nil, err
	}
	if n := strings.Count(string(source), e.old); n != 1 {
		return nil, fmt.Errorf("%s holds %q %d times instead of once; update test/chaos/planted.go", e.file, e.old, n)
	}
	return []byte(strings.Replace(string(source), e.old, e.new, 1)), nil
}

func moduleRoot(ctx context.Context) (string, error) {
	out, err := exec.CommandContext(ctx, "go", "list", "-f", "{{.Module.Dir}}", testenv.Module+"/relay").Output()
	if err != nil {
		return "", fmt.Errorf("find the source, which must be in or above the current folder: %w", err)
	}
	return strings.TrimSpace(string(out)), nil
}

// build compiles the relay, the consumer and the worker into a new workspace. An edit goes
// through an overlay, and never touches the source.
func build(ctx context.Context, e *edit) (_ *testenv.Workspace, err error) {
	ctx, cancel := context.WithTimeout(ctx, 15*time.Minute)
	defer cancel()
	root, err := moduleRoot(ctx)
	if err != nil {
		return nil, err
	}
	w, err := testenv.NewWorkspace("chaos-bin")
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			w.Close()
		}
	}()
	args := []string{"build", "-C", root, "-buildvcs=false", "-ldflags=-w", "-o", w.Dir()}
	if e != nil {
		source, err := e.apply(root)
		if err != nil {
			return nil, err
		}
		edited, overlay := filepath.Join(w.Dir(), "edited.go"), filepath.Join(w.Dir(), "overlay.json")
		mapping, err := json.Marshal(map[string]any{"Replace": map[string]string{filepath.Join(root, e.file): edited}})
		if err := errors.Join(err, os.WriteFile(edited, source, 0o600), os.WriteFile(overlay, mapping, 0o600)); err != nil {
			return nil, err
		}
		args = append(args, "-overlay", overlay)
	}
	cmd := exec.Command("go", append(args, "./cmd/relay", "./test/chaos/consumer", "./test/chaos/worker")...)
	cmd.Env = append(os.Environ(), "GOTMPDIR="+w.Dir())
	return w, execute(ctx, w, "build", cmd)
}
