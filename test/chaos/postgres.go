package main

import (
	"errors"
	"os/exec"
	"strconv"
	"strings"
	"syscall"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// suddenPostgres hits all of a server's processes at one moment. Walking their
// tree, as testenv does, takes many seconds with this many backends on a busy machine.
type suddenPostgres struct{ *testenv.Postgres }

func (p suddenPostgres) Freeze() error { return p.signal(syscall.SIGSTOP) }
func (p suddenPostgres) Thaw() error   { return p.signal(syscall.SIGCONT) }

func (p suddenPostgres) Kill() error {
	return errors.Join(p.signal(syscall.SIGKILL), p.Postgres.Kill()) // the second waits for the exit
}

// signal first stops the parent, which then can neither fork nor give up a child's id.
func (p suddenPostgres) signal(signal syscall.Signal) error {
	if err := syscall.Kill(p.Pid(), syscall.SIGSTOP); err != nil {
		return err
	}
	children, err := exec.Command("pgrep", "-P", strconv.Itoa(p.Pid())).Output()
	for child := range strings.FieldsSeq(string(children)) {
		if pid, err := strconv.Atoi(child); err == nil {
			_ = syscall.Kill(pid, signal) // it may have just exited
		}
	}
	return errors.Join(err, syscall.Kill(p.Pid(), signal))
}
