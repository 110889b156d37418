//go:build examples

package languages

import (
	"context"
	"net/url"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// Each program runs one message, whose handler calls the function work.
func TestAHandlerThatBlamesAHealthyDatabase(t *testing.T) {
	for name, command := range map[string][]string{
		"python":     {"../../examples/python/.venv/bin/python", "testdata/work.py"},
		"typescript": {"node", "testdata/work.mjs"},
		"java":       {"java", "-XX:TieredStopAtLevel=1", "-cp", "../../examples/java/target/example.jar", "testdata/Work.java"},
	} {
		for outcome, c := range map[string]struct {
			failures string
			parked   []string
		}{"is parked in the end": {"1000000", []string{"failed"}}, "pays nothing at first": {"10", nil}} {
			t.Run(name+" "+outcome, func(t *testing.T) {
				t.Parallel()
				database, err := url.Parse(testenv.SharedPostgres(t).NewOutbox(t))
				require.NoError(t, err)
				r := &rig{T: t, db: connect(t, database.String())}
				r.exec(`CREATE SEQUENCE calls; CREATE FUNCTION work() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
					IF nextval('calls') <= ` + c.failures + ` THEN
						RAISE 'no' USING ERRCODE = ('{40001,40P01,25006,53100,57P01,08P01}'::text[])[currval('calls') % 6 + 1];
					END IF; END $$`)
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				cmd := exec.CommandContext(ctx, command[0], command[1:]...)
				cmd.Env = append(os.Environ(), "PYTHONPATH=../../examples/python", "DATABASE_URL="+database.String(),
					"JDBC_URL=jdbc:postgresql://"+database.Host+database.Path+"?user=postgres")
				output, err := cmd.CombinedOutput()
				require.NoError(t, err, "%s", output)
				r.awaitParked(c.parked...)
				assert.Contains(t, string(output), "order-17")
			})
		}
	}
}
