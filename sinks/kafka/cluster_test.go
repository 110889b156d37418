package kafka

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
)

func TestAskingGetsPastSilentBrokersWithinAShortDeadline(t *testing.T) {
	client, err := kgo.NewClient(kgo.SeedBrokers("127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3")) // never dialled
	require.NoError(t, err)
	defer client.Close()
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 250*time.Millisecond)
		defer cancel()
		var asked atomic.Int32
		_, err := ask(ctx, client, func(ctx context.Context) (*struct{}, error) {
			if asked.Add(1) <= 2 {
				<-ctx.Done()
			}
			return nil, ctx.Err()
		})
		require.NoError(t, err)
	})
}

func TestACacheIsBounded(t *testing.T) {
	var cache expiring[int, int]
	for n := range 3 * maxRemembered {
		cache.put(n, n, time.Hour)
		require.LessOrEqual(t, len(cache.entries), maxRemembered)
		got, fresh := cache.get(n)
		require.True(t, fresh && got == n)
	}
}
