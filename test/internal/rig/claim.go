package rig

import (
	"syscall"

	"github.com/stretchr/testify/require"
)

// KeepBacklog makes sure that relays have work for some time.
func (r *Rig) KeepBacklog() {
	r.T.Helper()
	if r.Count(`status = 'pending'`) < 1000 {
		r.Commit(Spread(1500, "backlog", 150)...)
	}
}

// HoldsClaim reports whether the relay has lanes locked.
func (r *Rig) HoldsClaim(p *Relay) bool {
	r.T.Helper()
	return Value[bool](r, `SELECT EXISTS (SELECT FROM outbox.lanes l JOIN pg_stat_activity a ON a.backend_xid = l.xmax
		WHERE a.usename = $1 AND a.state = 'idle in transaction')`, p.Role)
}

// SuspendMidBatch stops the relay's process at a moment when it holds a claim,
// so that the next signal is sure to find work in flight.
func (r *Rig) SuspendMidBatch(p *Relay) {
	r.T.Helper()
	Await(r.T, "the relay to hold a claim", func() bool {
		p.RequireRunning()
		r.KeepBacklog()
		require.NoError(r.T, syscall.Kill(p.Pid(), syscall.SIGSTOP))
		if r.HoldsClaim(p) {
			return true
		}
		require.NoError(r.T, syscall.Kill(p.Pid(), syscall.SIGCONT))
		return false
	})
}
