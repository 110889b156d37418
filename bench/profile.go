package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// startProfile has perf record Postgres, the contender, and whatever they or the harness start next.
func (t *trial) startProfile() (stop func() error, err error) {
	if t.profile == "" {
		return func() error { return nil }, nil
	}
	postgres, err := family(t.postgres.Pid())
	if err != nil {
		return nil, err
	}
	pids := strings.ReplaceAll(strings.Trim(fmt.Sprint(slices.Concat(postgres, t.watched(), []int{os.Getpid()})), "[]"), " ", ",")
	file := filepath.Join(t.profile, t.scenario.name+"-"+t.contender+".perf")
	perf, err := t.workspace.Spawn("perf", exec.Command("perf", "record", "-g", "-F", "999", "-p", pids, "-o", file))
	if err != nil {
		return nil, err
	}
	return func() error {
		select {
		case <-perf.Done():
			return fmt.Errorf("perf ended early: %s", perf.Log())
		default:
			return perf.Stop(syscall.SIGINT)
		}
	}, nil
}
