package engine

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestATenantKeepsItsTurnOnlyIfItCanGoStraightOn(t *testing.T) {
	for name, c := range map[string]struct {
		rateLimit int
		err       error
		keeps     bool
	}{"sent": {keeps: true}, "failed": {err: assert.AnError}, "over its rate": {rateLimit: 1}} {
		crowd, err := NewCrowd(Config{Sink: &memorySink{}, RateLimit: c.rateLimit, Logger: quiet})
		require.NoError(t, err)
		d := assemble(crowd.Config(), nil, nil).dispatcher
		d.share, d.backlog = crowd.Share(10), true
		require.True(t, d.mayStart())
		d.running++
		d.finish(&worker{report: report{claimed: 1, sends: 1000, err: c.err}})
		assert.Equal(t, c.keeps, len(d.share.turns) == 1, name)
	}
}
