//go:build examples

package languages

import (
	"context"
	"net/url"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// A COMMIT after such a handler succeeds, with neither the claim nor the work.
func TestAHandlerThatRollsBackHasFailed(t *testing.T) {
	for name, command := range map[string][]string{
		"python":     {"../../examples/python/.venv/bin/python", "testdata/rollback.py"},
		"typescript": {"node", "testdata/rollback.mjs"},
		"java":       {"java", "-XX:TieredStopAtLevel=1", "-cp", "../../examples/java/target/example.jar", "testdata/Rollback.java"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			database, err := url.Parse(testenv.SharedPostgres(t).NewOutbox(t))
			require.NoError(t, err)
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			cmd := exec.CommandContext(ctx, command[0], command[1:]...)
			cmd.Env = append(os.Environ(), "PYTHONPATH=../../examples/python", "DATABASE_URL="+database.String(),
				"JDBC_URL=jdbc:postgresql://"+database.Host+database.Path+"?user=postgres")
			output, err := cmd.CombinedOutput()
			require.NoError(t, err, "%s", output)
			(&rig{T: t, db: connect(t, database.String())}).awaitParked("failed")
		})
	}
}
