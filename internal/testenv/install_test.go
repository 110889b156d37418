package testenv

import (
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

func emptyCache(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	t.Setenv("XDG_CACHE_HOME", "")
}

func TestAPrefixNeverFallsBackToTheSystemsServers(t *testing.T) {
	emptyCache(t)
	t.Setenv(PrefixVariable, t.TempDir())
	require.ErrorContains(t, Install(t.Context(), "postgres"), "has no initdb")
}

func TestKfakeStandsInOnlyOutsideCI(t *testing.T) {
	emptyCache(t)
	bin := t.TempDir()
	for _, name := range []string{"pgrep", "java", "mvn"} {
		require.NoError(t, os.WriteFile(filepath.Join(bin, name), []byte("#!/bin/sh\necho offline\nexit 1\n"), 0o755))
	}
	t.Setenv("PATH", bin)

	t.Setenv("CI", "")
	require.ErrorIs(t, Install(t.Context(), "kafka"), ErrStandIn)
	t.Setenv("CI", "true")
	_, err := StartKafka(t.Context())
	require.ErrorContains(t, err, "offline")
}

func TestRacingInstallsDoTheWorkOnce(t *testing.T) {
	emptyCache(t)
	var runs atomic.Int32
	var finished atomic.Bool
	var racers errgroup.Group
	for range 4 {
		racers.Go(func() error {
			return unless(t.Context(), finished.Load, func() error {
				runs.Add(1)
				defer finished.Store(true)
				return exec.Command("sleep", "0.1").Run()
			})
		})
	}
	require.NoError(t, racers.Wait())
	assert.EqualValues(t, 1, runs.Load())
}
