package testenv

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
)

const motoVersion = "5.2.5"

// moto's own "server" extra would bring the libraries of every AWS service.
var motoPackages = []string{"moto==" + motoVersion, "flask==3.1.3", "flask-cors==6.0.5"}

var pythonProgram = program{name: "python3", apt: "python3-venv", brew: "python"}

// Moto is moto's imitation of AWS, which takes any credentials and keeps its
// queues in memory.
type Moto struct{ server }

var sharedMoto = shared(func(ctx context.Context, _ ...string) (*Moto, error) { return StartMoto(ctx) })

// SharedMoto returns the test binary's own server.
func SharedMoto(t testing.TB) *Moto {
	t.Helper()
	return sharedMoto(t)
}

// StartMoto starts a new server.
func StartMoto(ctx context.Context) (*Moto, error) {
	m := &Moto{}
	err := m.launch(ctx, "moto", func(context.Context) error {
		venv, err := motoVenv()
		m.command = func() *exec.Cmd {
			cmd := exec.Command(filepath.Join(venv, "bin", "python"), "-m", "moto.server", "-H", "127.0.0.1", "-p", strconv.Itoa(m.port))
			// None of the user's AWS settings reach it.
			cmd.Env = []string{"HOME=" + m.Dir(), "AWS_EC2_METADATA_DISABLED=true", "AWS_ACCESS_KEY_ID=dummy", "AWS_SECRET_ACCESS_KEY=dummy"}
			return cmd
		}
		m.probe = m.accepts
		return err
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

// URL returns the endpoint for an SDK.
func (m *Moto) URL() string { return "http://" + m.Addr() }

func motoVenv() (string, error) {
	dir, err := cacheDir()
	return filepath.Join(dir, "moto-"+motoVersion), err
}

func downloadMoto(ctx context.Context) error {
	venv, err := motoVenv()
	if err != nil {
		return err
	}
	downloaded := func() bool {
		_, err := os.Stat(filepath.Join(venv, "bin", "python"))
		return err == nil
	}
	return unless(ctx, downloaded, func() error {
		// Debian's Python comes without the part that makes a venv.
		if exec.CommandContext(ctx, pythonProgram.find(), "-c", "import ensurepip").Run() != nil {
			if err := pythonProgram.install(ctx); err != nil {
				return err
			}
		}
		notice("downloading moto %s with pip into %s", motoVersion, venv)
		partial := venv + ".partial"
		defer func() { _ = os.RemoveAll(partial) }()
		if _, err := output(exec.CommandContext(ctx, pythonProgram.find(), "-m", "venv", "--clear", partial)); err != nil {
			return err
		}
		pip := append([]string{"-m", "pip", "install", "--quiet", "--no-compile"}, motoPackages...)
		if _, err := output(exec.CommandContext(ctx, filepath.Join(partial, "bin", "python"), pip...)); err != nil {
			return err
		}
		if err := os.RemoveAll(venv); err != nil { // left by a Python that is gone
			return err
		}
		return os.Rename(partial, venv)
	})
}
