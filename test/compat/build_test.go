//go:build compat

package compat

import (
	"bytes"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const releaseCommit = "0009235"

// A version is a source tree, with its relay command and testdata/app built against it.
type version struct{ source, relay, app string }

var release, checkout, damaged version

// damage turns a copy of the release into a version that breaks one promise of each kind.
var damage = []struct{ file, old, new string }{
	{"sinks/stdout/stdout.go", "func New(w io.Writer)", "func New(w io.Writer, _ ...int)"},
	{"cmd/relay/main.go", "root.AddCommand(adoptCommand())", ""},
	{"cmd/relay/doctor.go", `"strict"`, `"stern"`},
	{"cmd/relay/settings.go", "RELAY_LOG_FORMAT", "RELAY_LOG_FORM"},
	{"internal/tracing/tracing.go", `"OTEL_SDK_DISABLED"`, `"OTEL_DISABLED"`},
	{"internal/admin/message.go", `json:"deliver_at`, `json:"due_at`},
	{"internal/admin/apply.go", `json:"skipped"`, `json:"skipped,string"`},
	{"internal/dashboard/dashboard.go", `"POST /discard"`, `"POST /drop"`},
	{"internal/metrics/metrics.go", `"purged_total"`, `"deleted_total"`},
	{"internal/metrics/metrics.go", `[]string{"outcome"}`, `[]string{"result"}`},
	{"inbox/internal/metrics/metrics.go", `"conflicts_total"`, `"clashes_total"`},
	{"migrations/inbox/0001_inbox.sql", "FUNCTION inbox.idempotency_key", "FUNCTION inbox.key"},
	{"migrations/inbox/0001_inbox.sql", "attempts     integer", "attempts     smallint"},
}

func TestMain(m *testing.M) {
	workspace, err := testenv.NewWorkspace("compat")
	if err != nil {
		log.Fatal(err)
	}
	status := 1
	if err := buildVersions(workspace.Dir()); err != nil {
		log.Print(err)
	} else {
		status = m.Run()
	}
	testenv.CloseShared()
	workspace.Close()
	os.Exit(status)
}

func buildVersions(dir string) error {
	root, err := filepath.Abs("../..")
	if err != nil {
		return err
	}
	archive := filepath.Join(dir, "release.tar")
	if err := execute("git", "-C", root, "archive", "--output", archive, releaseCommit); err != nil {
		return fmt.Errorf("these tests need commit %s from the git history; in a shallow clone, run `git fetch --unshallow`: %w", releaseCommit, err)
	}
	for name, v := range map[string]*version{"release": &release, "checkout": &checkout, "damaged": &damaged} {
		*v = version{filepath.Join(dir, name), filepath.Join(dir, name+"-relay"), filepath.Join(dir, name+"-app")}
	}
	checkout.source = root
	for _, v := range []version{release, damaged} {
		if err := os.Mkdir(v.source, 0o755); err != nil {
			return err
		}
		if err := execute("tar", "-C", v.source, "-xf", archive); err != nil {
			return err
		}
	}
	for _, d := range damage {
		path := filepath.Join(damaged.source, d.file)
		text, err := os.ReadFile(path)
		if err != nil || !bytes.Contains(text, []byte(d.old)) {
			return fmt.Errorf("the release has no %q in %s", d.old, d.file)
		}
		if err := os.WriteFile(path, bytes.Replace(text, []byte(d.old), []byte(d.new), 1), 0o644); err != nil {
			return err
		}
	}
	app := filepath.Join(root, "test/compat/testdata/app/main.go")
	for _, v := range []version{release, checkout, damaged} {
		for binary, source := range map[string]string{v.relay: "./cmd/relay", v.app: app} {
			if err := execute("go", "-C", v.source, "build", "-buildvcs=false", "-ldflags=-s", "-o", binary, source); err != nil {
				return err
			}
		}
	}
	return nil
}

func execute(program string, args ...string) error {
	if out, err := exec.Command(program, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s %s: %w\n%s", program, strings.Join(args, " "), err, out)
	}
	return nil
}

// read returns the text of the version's files that match the patterns, apart from tests.
func (v version) read(t testing.TB, patterns ...string) (text string) {
	for _, pattern := range patterns {
		paths, err := filepath.Glob(filepath.Join(v.source, pattern))
		require.NoError(t, err)
		require.NotEmpty(t, paths, pattern)
		for _, path := range paths {
			if !strings.HasSuffix(path, "_test.go") {
				text += readFile(t, path)
			}
		}
	}
	return text
}

func readFile(t testing.TB, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

// failureOf runs a check that should fail, and returns what it reported.
func failureOf(t testing.TB, check func(testing.TB)) string {
	r, done := &recorder{TB: t}, make(chan struct{})
	go func() {
		defer close(done)
		check(r)
	}()
	<-done
	return r.report
}

type recorder struct {
	testing.TB
	report string
}

func (r *recorder) Errorf(format string, args ...any) { r.report += fmt.Sprintf(format, args...) }
func (r *recorder) FailNow()                          { runtime.Goexit() }
