package kafka

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
)

func sinkOnFirstBroker(t *testing.T, brokers int) (*kfake.Cluster, *Sink) {
	t.Helper()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(brokers))
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	sink, err := New(Config{Brokers: cluster.ListenAddrs()[:1]})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sink.Close()) })
	return cluster, sink
}

func TestReadyAsksAgainWhenAFailedPublishClosesItsClient(t *testing.T) {
	t.Parallel()
	cluster, sink := sinkOnFirstBroker(t, 1)
	cluster.ControlKey(int16(kmsg.Metadata), func(kmsg.Request) (kmsg.Response, error, bool) {
		sink.markLost()
		return nil, nil, true
	})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	require.NoError(t, sink.Ready(ctx))
}
