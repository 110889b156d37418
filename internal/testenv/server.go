package testenv

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"sync"
	"syscall"
	"time"
)

// server is what all servers share: a program that can be run again and again
// on one folder and one port. A kind of server fills in the three hooks.
type server struct {
	name      string
	port      int
	workspace *Workspace

	command    func() *exec.Cmd
	probe      func(context.Context) error // nil when the server takes clients
	stopSignal syscall.Signal

	mu      sync.Mutex
	process *Process
}

// launch installs what is missing, makes the folder, calls prepare to fill it
// and the hooks, and starts the server.
func (s *server) launch(ctx context.Context, name string, prepare func(context.Context) error) (err error) {
	if err := Install(ctx, name); err != nil {
		return err
	}
	s.name, s.stopSignal = name, syscall.SIGTERM
	if s.port, err = FreePort(); err != nil {
		return err
	}
	if s.workspace, err = NewWorkspace(name); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err = prepare(ctx); err == nil {
		err = s.Start(ctx)
	}
	if err != nil {
		s.Close()
	}
	return err
}

// Addr returns the host and port that clients connect to.
func (s *server) Addr() string { return loopback(s.port) }

// Dir returns the folder that holds the server's data, settings and log.
func (s *server) Dir() string { return s.workspace.Dir() }

// Start starts a stopped or killed server on the same data and ports, and
// returns when it takes clients. On a running server it only waits for that.
func (s *server) Start(ctx context.Context) error {
	process, err := s.spawn()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		attempt, cancelAttempt := context.WithTimeout(ctx, 10*time.Second)
		err := s.probe(attempt)
		cancelAttempt()
		if err == nil {
			return nil
		}
		select {
		case <-process.done:
			return process.explain(errors.New("exited while starting"))
		case <-ctx.Done():
			return process.explain(fmt.Errorf("not ready: %w: %w", ctx.Err(), err))
		case <-time.After(100 * time.Millisecond):
		}
	}
}

func (s *server) spawn() (*Process, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.process == nil || s.process.exited() {
		process, err := s.workspace.Spawn(s.name, s.command())
		if err != nil {
			return nil, err
		}
		s.process = process
	}
	return s.process, nil
}

func (s *server) current() *Process {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.process
}

// Pid returns the id of the server's main process.
func (s *server) Pid() int { return s.current().Pid() }

// Log returns what the server has printed, over all its runs.
func (s *server) Log() string { return s.current().Log() }

// Kill ends the server with SIGKILL, as a crash would.
func (s *server) Kill() error { return s.current().Kill() }

// Stop shuts the server down cleanly.
func (s *server) Stop() error { return s.current().Stop(s.stopSignal) }

// Freeze suspends the server. Its connections stay open and silent.
func (s *server) Freeze() error { return s.current().Freeze() }

// Thaw undoes Freeze.
func (s *server) Thaw() error { return s.current().Thaw() }

// Close ends the server and removes its data.
func (s *server) Close() { s.workspace.Close() }
