package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// lastRelease is the commit that the checkout is compared with, and its name as a contender.
const lastRelease = "0009235"

// build is a relay binary, and databases with the schema that it makes.
type build struct {
	binary    string
	env       []string
	empty     *database
	templates map[workload]*database
	counted   *database // under valgrind
}

func (b *bench) newBuild(ctx context.Context, binary string, env []string) (_ *build, err error) {
	made := &build{binary: binary, env: env, templates: map[workload]*database{}}
	if made.empty, err = b.createDatabase(ctx, "template0"); err != nil {
		return nil, err
	}
	if err := made.migrate(ctx, made.empty); err != nil {
		return nil, err
	}
	return made, made.empty.exec(ctx, `CREATE TABLE orders (id bigint PRIMARY KEY, customer text NOT NULL)`, plainTable)
}

func (b *build) migrate(ctx context.Context, d *database) error {
	migrate := exec.CommandContext(ctx, b.binary, "migrate")
	migrate.Env = []string{"RELAY_DATABASE_URL=" + d.url()}
	return execute(migrate)
}

// released is c with the last release's binary, schema and defaults.
func released(c contender) contender {
	name := lastRelease
	if c.name != nameRelay && c.name != nameNormal {
		name += "-" + c.name
	}
	return contender{name, func(ctx context.Context, t *trial) error {
		if t.lastBuild == nil {
			binary, err := compileRelease(ctx)
			if err != nil {
				return err
			}
			if t.lastBuild, err = t.newBuild(ctx, binary, nil); err != nil {
				return err
			}
		}
		t.build = t.lastBuild
		return c.run(ctx, t)
	}}
}

func (b *bench) compileCheckout(ctx context.Context) (binary string, err error) {
	workspace, err := testenv.NewWorkspace("bin")
	if err != nil {
		return "", err
	}
	b.onClose(workspace.Close)
	binary = filepath.Join(workspace.Dir(), "relay")
	if err := execute(compile(ctx, "..", binary)); err != nil {
		return "", fmt.Errorf("build the relay (run this in bench/, or pass -relay): %w", err)
	}
	return binary, nil
}

// compileRelease keeps its binary, one for each version of Go.
func compileRelease(ctx context.Context) (binary string, err error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	cache = filepath.Join(cache, "outbox-relay")
	binary = filepath.Join(cache, "relay-"+lastRelease+"-"+runtime.Version())
	if _, err := os.Stat(binary); !errors.Is(err, os.ErrNotExist) {
		return binary, err
	}
	if err := os.MkdirAll(cache, 0o755); err != nil {
		return "", err
	}
	source, err := os.MkdirTemp(cache, "release-partial-")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(source) }()
	archive, partial := filepath.Join(source, "source.tar"), filepath.Join(source, "relay.partial")
	if err := execute(
		exec.CommandContext(ctx, "git", "-C", "..", "archive", "--output", archive, lastRelease),
		exec.CommandContext(ctx, "tar", "-C", source, "-xf", archive),
		compile(ctx, source, partial),
	); err != nil {
		return "", fmt.Errorf("build %s, which needs the git history: %w", lastRelease, err)
	}
	return binary, os.Rename(partial, binary)
}

// compile builds in the product's own module, so the peers' dependencies cannot change the binary.
func compile(ctx context.Context, source, binary string) *exec.Cmd {
	return exec.CommandContext(ctx, "go", "-C", source, "build", "-buildvcs=false", "-o", binary, "./cmd/relay")
}

func execute(commands ...*exec.Cmd) error {
	for _, cmd := range commands {
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", cmd, err, out)
		}
	}
	return nil
}
