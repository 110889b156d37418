package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const ticksPerSecond = 100 // of the times in /proc

// cpuSeconds adds up the CPU time of processes, and of their children that have ended.
func cpuSeconds(pids ...int) (seconds float64) {
	for _, pid := range pids {
		// A backend that has just gone counts with its parent.
		if proc, err := procfs.NewProc(pid); err == nil {
			stat, _ := proc.Stat()
			seconds += cpuClock(pid).Seconds() + float64(stat.CUTime+stat.CSTime)/ticksPerSecond
		}
	}
	return seconds
}

// cpuClock returns a process's CPU time, or 0 if it has gone. /proc rounds that
// down to ticks, which would hide the work of many lightly used backends.
func cpuClock(pid int) time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|2), &used) // the id that clock_getcpuclockid gives
	return time.Duration(used.Nano())
}

// family returns a process and its children.
func family(pid int) ([]int, error) {
	children, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", pid))
	pids := []int{pid}
	for field := range strings.FieldsSeq(string(children)) {
		child, err := strconv.Atoi(field)
		if err != nil {
			return nil, err
		}
		pids = append(pids, child)
	}
	return pids, err
}

// peakMegabytes returns the most resident memory that any of the processes has had.
func peakMegabytes(pids []int) (peak float64, err error) {
	for _, pid := range pids {
		proc, err := procfs.NewProc(pid)
		if err != nil {
			return 0, err
		}
		status, err := proc.NewStatus()
		if err != nil {
			return 0, err
		}
		peak = max(peak, float64(status.VmHWM)/1e6)
	}
	return peak, nil
}

// proportionalMegabytes adds up the processes' memory, with a shared page divided among those that share it.
func proportionalMegabytes(pids []int) (sum float64, err error) {
	for _, pid := range pids {
		proc, err := procfs.NewProc(pid)
		var rollup procfs.ProcSMapsRollup
		if err == nil {
			rollup, err = proc.ProcSMapsRollup()
		}
		if errors.Is(err, os.ErrPermission) { // any other error is that of a backend that has just gone
			return 0, err
		}
		sum += float64(rollup.Pss) / 1e6
	}
	return sum, nil
}

// usage is CPU time so far, in seconds.
type usage struct{ own, postgres float64 }

func (t *trial) usage() (usage, error) {
	postgres, err := family(t.postgres.Pid())
	return usage{own: cpuSeconds(t.watched()...), postgres: cpuSeconds(postgres...)}, err
}
