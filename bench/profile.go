package main

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"syscall"
)

// startProfile has perf record the whole machine, since a list of processes is out of date as soon as one exits.
func (t *trial) startProfile() (stop func() error, err error) {
	if t.profile == "" {
		return func() error { return nil }, nil
	}
	file := filepath.Join(t.profile, t.scenario.name+"-"+t.contender+".perf")
	perf, err := t.workspace.Spawn("perf", exec.Command("perf", "record", "-g", "-F", "999", "-a", "-o", file))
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
