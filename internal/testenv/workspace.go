package testenv

import (
	"context"
	_ "embed"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

//go:embed watchdog.sh
var watchdogScript string

// Workspace is a temporary folder and the processes that run in it. A watchdog
// process removes both, because this one may be killed before it can.
type Workspace struct {
	dir      string
	watchdog *exec.Cmd
	lifeline io.WriteCloser

	mu      sync.Mutex
	running map[*Process]bool
	closed  bool
}

// NewWorkspace creates a workspace with name in its folder's name.
func NewWorkspace(name string) (*Workspace, error) {
	dir, err := os.MkdirTemp("", "testenv-"+name+"-")
	if err != nil {
		return nil, err
	}
	w := &Workspace{dir: dir, running: map[*Process]bool{}}
	w.watchdog = exec.Command("sh", "-c", watchdogScript, "watchdog", dir)
	w.watchdog.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if w.lifeline, err = w.watchdog.StdinPipe(); err == nil {
		err = w.watchdog.Start()
	}
	if err != nil {
		_ = os.Remove(dir)
		return nil, fmt.Errorf("start the watchdog: %w", err)
	}
	return w, nil
}

// Dir returns the folder.
func (w *Workspace) Dir() string { return w.dir }

func (w *Workspace) path(name string) string { return filepath.Join(w.dir, name) }

func (w *Workspace) writeLines(name string, lines ...string) error {
	return os.WriteFile(w.path(name), []byte(strings.Join(lines, "\n")+"\n"), 0o600)
}

// Spawn starts cmd in the folder, and appends its output to the file name.log there.
func (w *Workspace) Spawn(name string, cmd *exec.Cmd) (*Process, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return nil, fmt.Errorf("start %s: the workspace is closed", name)
	}
	log, err := os.OpenFile(w.path(name+".log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	// Hiding the file makes exec use a pipe. Children inherit it, so Wait
	// returns only when they too are gone.
	cmd.Stdout = struct{ io.Writer }{log}
	cmd.Stderr = cmd.Stdout
	cmd.Dir = w.dir
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setsid = true
	if err := cmd.Start(); err != nil {
		_ = log.Close()
		return nil, fmt.Errorf("start %s: %w", name, err)
	}
	p := &Process{name: name, cmd: cmd, logPath: log.Name(), done: make(chan struct{})}
	w.running[p] = true
	w.tellWatchdog()
	go func() {
		defer close(p.done)
		p.err = cmd.Wait()
		_ = log.Close()
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.running, p)
		w.tellWatchdog()
	}()
	return p, nil
}

// run runs a setup step to its end.
func (w *Workspace) run(ctx context.Context, name string, cmd *exec.Cmd) error {
	process, err := w.Spawn(name, cmd)
	if err != nil {
		return err
	}
	return process.Wait(ctx)
}

func (w *Workspace) tellWatchdog() {
	var pids []string
	for p := range w.running {
		pids = append(pids, strconv.Itoa(p.Pid()))
	}
	// The write fails only after Close, when there is nobody left to tell.
	_, _ = fmt.Fprintln(w.lifeline, strings.Join(pids, " "))
}

// Close kills what still runs and removes the folder. It is safe to repeat.
func (w *Workspace) Close() {
	w.mu.Lock()
	if w.closed {
		w.mu.Unlock()
		return
	}
	w.closed = true
	var dying []*Process
	for p := range w.running {
		dying = append(dying, p)
	}
	w.mu.Unlock()

	_ = w.lifeline.Close()
	_ = w.watchdog.Wait()
	for _, p := range dying {
		_ = p.awaitExit()
	}
}
