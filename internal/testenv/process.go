package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Process is one run of a program in a Workspace.
type Process struct {
	name    string
	cmd     *exec.Cmd
	logPath string
	done    chan struct{}
	err     error
}

// Pid returns the process id.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Done is closed when the process and its children have exited.
func (p *Process) Done() <-chan struct{} { return p.done }

func (p *Process) exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait waits for the exit. If that is a failure, the error ends with the last of the output.
func (p *Process) Wait(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return p.explain(ctx.Err())
	case <-p.done:
		return p.explain(p.err)
	}
}

// Log returns the output of every run under this process's name.
func (p *Process) Log() string {
	log, err := os.ReadFile(p.logPath)
	if err != nil {
		return err.Error()
	}
	return string(log)
}

func (p *Process) explain(err error) error {
	if err == nil {
		return nil
	}
	log := p.Log()
	return fmt.Errorf("%s: %w\n%s", p.name, err, log[max(0, len(log)-4000):])
}

// Kill sends SIGKILL to the process and its children, and waits until they are gone.
func (p *Process) Kill() error {
	if p.exited() {
		return nil
	}
	// Freezing first keeps the survivors from tidying up after the first to die.
	if err := errors.Join(p.Freeze(), signalTree(p.Pid(), syscall.SIGKILL)); err != nil {
		return err
	}
	return p.awaitExit()
}

// Stop sends the signal that asks the process to end, and waits until it has.
func (p *Process) Stop(signal syscall.Signal) error {
	if p.exited() {
		return nil
	}
	if err := errors.Join(p.Thaw(), send(p.Pid(), signal)); err != nil {
		return err
	}
	return p.awaitExit()
}

// Freeze suspends the process and its children. Their connections stay open and silent.
func (p *Process) Freeze() error {
	if p.exited() {
		return nil
	}
	if err := send(p.Pid(), syscall.SIGSTOP); err != nil {
		return err
	}
	return signalTree(p.Pid(), syscall.SIGSTOP)
}

// Thaw undoes Freeze.
func (p *Process) Thaw() error {
	if p.exited() {
		return nil
	}
	return signalTree(p.Pid(), syscall.SIGCONT)
}

func (p *Process) awaitExit() error {
	select {
	case <-p.done:
		return nil
	case <-time.After(patience):
		return p.explain(errors.New("still running"))
	}
}

// signalTree follows parentage, children first. A process group would not do:
// each Postgres backend makes its own.
func signalTree(pid int, signal syscall.Signal) error {
	children, err := exec.Command("pgrep", "-P", strconv.Itoa(pid)).Output()
	var exit *exec.ExitError
	if errors.As(err, &exit) && exit.ExitCode() == 1 {
		err = nil // no children
	}
	for field := range strings.FieldsSeq(string(children)) {
		child, parseErr := strconv.Atoi(field)
		if parseErr != nil {
			return parseErr
		}
		err = errors.Join(err, signalTree(child, signal))
	}
	return errors.Join(err, send(pid, signal))
}

func send(pid int, signal syscall.Signal) error {
	if err := syscall.Kill(pid, signal); !errors.Is(err, syscall.ESRCH) {
		return err
	}
	return nil
}

// output runs a short command and returns what it printed.
func output(cmd *exec.Cmd) (string, error) {
	out, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s", filepath.Base(cmd.Path), err, out)
	}
	return string(out), err
}
