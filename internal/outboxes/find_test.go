package outboxes

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pgpool"
)

func TestAShardIsLeftOutOnlyIfItRepeatsAnAddress(t *testing.T) {
	const server = "postgres://relay@127.0.0.1:1/"
	s := Selection{Address: outboxdb.Address{URL: server + "a"}, Shards: func() ([]config.Shard, error) {
		return []config.Shard{{Name: "same", URL: server + "a"}, {Name: "other", URL: server + "b"}}, nil
	}}
	use := outboxdb.Use{Pool: func(string) *pgpool.Pool { return nil }}
	servers, err := s.Servers(use)
	require.NoError(t, err)
	require.Len(t, servers, 2)
	assert.Equal(t, "other", servers[1].Shard)

	s.Databases = Names{"tenant_*"}
	_, err = s.Servers(use)
	assert.ErrorContains(t, err, "other has the host and user of RELAY_DATABASE_URL")
}
