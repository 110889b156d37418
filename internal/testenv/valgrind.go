package testenv

import (
	"context"
	"os/exec"
	"slices"
)

var valgrindProgram = program{name: "valgrind", apt: "valgrind"}

// RestartUnderValgrind runs the server and its backends under valgrind, which
// it installs if it is missing. The tool's files appear in Dir.
func (p *Postgres) RestartUnderValgrind(ctx context.Context, options ...string) error {
	limited, cancel := context.WithTimeout(ctx, installPatience)
	defer cancel()
	if err := installPrograms(limited, valgrindProgram); err != nil {
		return err
	}
	if err := p.Stop(); err != nil {
		return err
	}
	plain := p.command
	p.command = func() *exec.Cmd {
		cmd := plain()
		cmd.Path = valgrindProgram.find()
		cmd.Args = slices.Concat([]string{cmd.Path}, options, cmd.Args)
		return cmd
	}
	return p.Start(ctx)
}
