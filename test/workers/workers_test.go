//go:build examples

package workers

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const patience = 2 * time.Minute

// Each program consumes as billing, with a lease of two seconds. Its handler writes
// a row of effects in the framework's own way, and enqueues a message. Then, on a
// first attempt, it throws if the body is "fail", and prints "hanging" and hangs if it
// is "hang". For "slow" it prints that, and takes a second.
func programs(t *testing.T) map[string][]string {
	root, err := filepath.Abs("../..")
	require.NoError(t, err)
	all := map[string][]string{}
	for _, name := range strings.Fields("django psycopg psycopg2 sqlalchemy asyncpg psycopg-async sqlalchemy-async") {
		all[name] = []string{root + "/clients/python/.venv/bin/python", root + "/clients/python/tests/frameworks.py", name}
	}
	for _, name := range strings.Fields("pg knex drizzle prisma") {
		all[name] = []string{"node", root + "/clients/node/test/worker.js", name}
	}
	for _, name := range strings.Fields("jdbc spring") {
		all[name] = []string{"java", "-XX:TieredStopAtLevel=1", "-cp", root + "/examples/java/target/example.jar", root + "/test/workers/testdata/Worker.java", name}
	}
	return all
}

type rig struct {
	*testing.T
	db        *pgxpool.Pool
	workspace *testenv.Workspace
	command   []string
	env       []string
	started   int
}

func newRig(t *testing.T, command []string) *rig {
	database, err := url.Parse(testenv.SharedPostgres(t).NewOutbox(t))
	require.NoError(t, err)
	r := &rig{T: t, command: command, env: append(os.Environ(),
		"DATABASE_URL="+database.String(), "JDBC_URL=jdbc:postgresql://"+database.Host+database.Path+"?user=postgres")}
	r.db, err = pgxpool.New(t.Context(), database.String())
	require.NoError(t, err)
	t.Cleanup(r.db.Close)
	r.workspace, err = testenv.NewWorkspace("workers")
	require.NoError(t, err)
	t.Cleanup(r.workspace.Close)
	r.exec(`CREATE TABLE effects (n bigserial PRIMARY KEY, message_id text, key text); SELECT inbox.configure('billing', retry_min => '50 ms')`)
	return r
}

func (r *rig) exec(sql string, args ...any) {
	_, err := r.db.Exec(r.Context(), sql, args...)
	require.NoError(r, err)
}

func (r *rig) value(sql string) (text string) {
	assert.NoError(r, r.db.QueryRow(r.Context(), sql).Scan(&text))
	return text
}

func (r *rig) start() *testenv.Process {
	cmd := exec.Command(r.command[0], r.command[1:]...)
	cmd.Env = r.env
	r.started++
	process, err := r.workspace.Spawn(fmt.Sprint("worker-", r.started), cmd)
	require.NoError(r, err)
	r.Cleanup(func() {
		if r.Failed() {
			r.Log(process.Log())
		}
	})
	return process
}

// deliver sends each message twice. Its key is its number modulo five.
func (r *rig) deliver(first, last int, body string) {
	r.exec(`SELECT inbox.receive('billing', n::text, $3::text::bytea, (n % 5)::text::bytea) FROM generate_series($1::int, $2) n, generate_series(1, 2) ORDER BY n`, first, last, body)
	r.exec(`NOTIFY inbox, 'billing'`)
}

// whoPrints waits for one of the workers to print a line.
func (r *rig) whoPrints(line string, workers []*testenv.Process) (index int) {
	require.Eventually(r, func() bool {
		index = slices.IndexFunc(workers, func(p *testenv.Process) bool { return slices.Contains(strings.Split(p.Log(), "\n"), line) })
		return index >= 0
	}, patience, 10*time.Millisecond, "waiting for %q", line)
	return index
}

func TestWorkersThatAreKilledMidHandlerHaveOneEffectInOrder(t *testing.T) {
	for name, command := range programs(t) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, command)
			workers := []*testenv.Process{r.start(), r.start()}
			for _, n := range []int{0, 30} {
				r.deliver(n+1, n+10, "fine")
				r.deliver(n+11, n+11, "hang")
				r.deliver(n+12, n+14, "fail")
				r.deliver(n+15, n+30, "fine")
				victim := r.whoPrints("hanging", workers)
				require.NoError(t, workers[victim].Kill())
				workers[victim] = r.start()
			}
			require.Eventually(t, func() bool { return r.value(`SELECT count(*)::text FROM inbox.parked`) == "0" }, patience, 50*time.Millisecond)
			r.deliver(1, 60, "fine") // late copies, and conflicts where the body was another
			r.exec(`DELETE FROM inbox.parked WHERE reason = 'conflict'`)

			r.deliver(61, 61, "slow")
			stopped := workers[r.whoPrints("slow", workers)]
			require.NoError(t, stopped.Stop(syscall.SIGTERM))
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			if err := stopped.Wait(ctx); command[0] != "java" { // whose status after a signal is never 0
				assert.NoError(t, err)
			}

			assert.Equal(t, "61 61 0", r.value(`SELECT format('%s %s %s', count(*), count(DISTINCT message_id), count(*) FILTER (WHERE step <> 5))
				FROM (SELECT message_id, message_id::int - lag(message_id::int) OVER (PARTITION BY key ORDER BY n) AS step FROM effects) steps`),
				"effects, messages, and steps out of order")
			assert.Equal(t, "61 61", r.value(`SELECT format('%s %s', count(*), count(DISTINCT payload)) FROM outbox.messages`))
		})
	}
}
