package kafka

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
)

// Learnt addresses would crowd out the listed one, which alone finds a cluster that has moved.
func TestLearntSeedsAreFewAndServeOnlyTheFirstConnection(t *testing.T) {
	t.Parallel()
	_, sink := sinkOnFirstBroker(t, 6)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	require.NoError(t, sink.Ready(ctx))

	client, err := kgo.NewClient(sink.options...)
	require.NoError(t, err)
	defer client.Close()
	for _, want := range []int{4, 1} {
		require.NoError(t, sink.ping(ctx, client))
		require.Len(t, client.SeedBrokers(), want)
	}
}
