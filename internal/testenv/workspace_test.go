package testenv

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const ownerVariable = "TESTENV_TEST_OWNER"

// ownFrozenPostgres is the part of the process that gets killed. Frozen
// processes are the hardest to clean up, as none of them exits by itself.
func ownFrozenPostgres(t *testing.T) {
	pg := SharedPostgres(t)
	backend := connect(t, pg.URL("postgres")).PgConn().PID()
	require.NoError(t, pg.Freeze())
	fmt.Println(pg.Pid(), backend, pg.port, pg.Dir())
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func TestNothingOutlivesAKilledOwner(t *testing.T) {
	if os.Getenv(ownerVariable) != "" {
		ownFrozenPostgres(t)
		return
	}
	t.Parallel()
	owner := exec.CommandContext(deadline(t), os.Args[0], "-test.run=^"+t.Name()+"$")
	owner.Env = append(os.Environ(), ownerVariable+"=1")
	_, err := owner.StdinPipe()
	require.NoError(t, err)
	stdout, err := owner.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, owner.Start())
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	fields := strings.SplitN(strings.TrimSpace(line), " ", 4)
	require.Len(t, fields, 4, line)
	pids, dir := fields[:2], fields[3]
	port, err := strconv.Atoi(fields[2])
	require.NoError(t, err, line)

	living := func() (count int) {
		states, _ := exec.Command("ps", "-o", "stat=", "-p", strings.Join(pids, ",")).Output()
		for state := range strings.FieldsSeq(string(states)) {
			if !strings.HasPrefix(state, "Z") {
				count++
			}
		}
		return count
	}
	require.Equal(t, 2, living())
	require.DirExists(t, dir)
	require.ErrorContains(t, reserve(port), "listen udp4", "the owner's reservation holds in other processes")

	require.NoError(t, owner.Process.Kill())
	require.Error(t, owner.Wait())
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.NoDirExists(t, dir)
		assert.Zero(t, living())
	}, patience, 100*time.Millisecond)
}
