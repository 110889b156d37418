package testenv

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const kafkaVersion = "4.4.0"

var (
	//go:embed apt-install.sh
	aptInstallScript string
	//go:embed kafka-pom.xml
	kafkaPOM string
)

// ErrStandIn marks a failure to install Apache Kafka that StartKafka survives.
var ErrStandIn = errors.New("kfake stands in for Apache Kafka, which could not be installed")

// Servers returns the names that Install takes.
func Servers() []string { return slices.Sorted(maps.Keys(needs)) }

// Install installs whatever the named server lacks, and says so on standard error.
func Install(ctx context.Context, name string) error {
	programs, known := needs[name]
	if !known {
		return fmt.Errorf("unknown server %q: expected one of %s", name, strings.Join(Servers(), ", "))
	}
	limited, cancel := context.WithTimeout(ctx, installPatience)
	defer cancel()
	err := installPrograms(limited, programs...)
	if name == "moto" && err == nil {
		return downloadMoto(limited)
	}
	if name != "kafka" {
		return err
	}
	if err == nil {
		err = downloadKafka(limited)
	}
	if inCI, _ := strconv.ParseBool(os.Getenv("CI")); err != nil && !inCI && ctx.Err() == nil {
		return fmt.Errorf("%w: %w", ErrStandIn, err)
	}
	return err
}

func installPrograms(ctx context.Context, programs ...program) error {
	for _, p := range programs {
		installed := func() bool { return p.find() != "" }
		if err := unless(ctx, installed, func() error { return p.install(ctx) }); err != nil {
			return fmt.Errorf("install %s: %w", p.name, err)
		}
	}
	return nil
}

func (p program) install(ctx context.Context) error {
	if dir := p.prefixDir(); dir != "" {
		return fmt.Errorf("%s is set, but %s has no %s", PrefixVariable, dir, p.name)
	}
	if _, err := exec.LookPath("apt-get"); err == nil {
		args := append([]string{"sh", "-c", aptInstallScript, "apt-install", p.apt}, p.services...)
		if os.Geteuid() != 0 {
			args = append([]string{"sudo"}, args...)
		}
		notice("installing %s with apt-get, as root", p.apt)
		return runVisibly(exec.CommandContext(ctx, args[0], args[1:]...))
	}
	if _, err := exec.LookPath("brew"); err == nil && p.brew != "" {
		notice("installing %s with Homebrew", p.brew)
		return runVisibly(exec.CommandContext(ctx, "brew", "install", p.brew))
	}
	return errors.New("found neither apt-get nor Homebrew: install it yourself and put it in PATH")
}

func cacheDir() (string, error) {
	dir, err := os.UserCacheDir()
	return filepath.Join(dir, "outbox-relay"), err
}

func kafkaJars() (string, error) {
	dir, err := cacheDir()
	return filepath.Join(dir, "kafka-"+kafkaVersion), err
}

func downloadKafka(ctx context.Context) error {
	jars, err := kafkaJars()
	if err != nil {
		return err
	}
	downloaded := func() bool {
		_, err := os.Stat(jars)
		return err == nil
	}
	if downloaded() {
		return nil
	}
	if err := installPrograms(ctx, mavenProgram); err != nil {
		return err
	}
	return unless(ctx, downloaded, func() error {
		notice("downloading Apache Kafka %s with Maven into %s", kafkaVersion, jars)
		// The rename at the end keeps half a download from passing for a whole one.
		partial := jars + ".partial"
		defer func() { _ = os.RemoveAll(partial) }()
		if err := errors.Join(os.RemoveAll(partial), os.Mkdir(partial, 0o755),
			os.WriteFile(filepath.Join(partial, "pom.xml"), []byte(kafkaPOM), 0o644)); err != nil {
			return err
		}
		mvn := exec.CommandContext(ctx, mavenProgram.find(), "--batch-mode", "--quiet", "dependency:copy-dependencies",
			"-Dkafka.version="+kafkaVersion, "-DoutputDirectory=jars", "-Dmaven.repo.local="+filepath.Join(partial, "repository"))
		mvn.Dir = partial
		if _, err := output(mvn); err != nil {
			return err
		}
		// Loading the main class shows that this Java is new enough.
		if _, err := output(exec.CommandContext(ctx, javaProgram.find(), "--dry-run", "-cp", filepath.Join(partial, "jars", "*"), "kafka.Kafka")); err != nil {
			return fmt.Errorf("kafka needs Java 17 or later: %w", err)
		}
		return os.Rename(filepath.Join(partial, "jars"), jars)
	})
}

// unless does the work if it is not done. A file lock makes racing test
// binaries take turns, so that only the first does it.
func unless(ctx context.Context, done func() bool, work func() error) error {
	if done() {
		return nil
	}
	dir, err := cacheDir()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	lock, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()
	for {
		err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
		if err == nil {
			break
		}
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			return err
		}
		if wait.For(ctx, 200*time.Millisecond) != nil {
			return fmt.Errorf("wait for another install: %w", ctx.Err())
		}
	}
	if done() {
		return nil
	}
	if err := work(); err != nil {
		return err
	}
	if !done() {
		return errors.New("still missing after the install")
	}
	return nil
}

func runVisibly(cmd *exec.Cmd) error {
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	return cmd.Run()
}

func notice(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "testenv: "+format+"\n", args...)
}
