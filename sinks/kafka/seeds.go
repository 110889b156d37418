package kafka

import (
	"net"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// maxLearnt is small because a client may wait for each address that has gone silent.
const maxLearnt = 3

// seeds are the addresses from which a client learns the cluster. The sink's
// clients connect at different times, and the listed brokers may be down by then.
type seeds struct {
	listed []string
	all    atomic.Pointer[[]string] // also those that the cluster last named; nil until it has
}

func (s *seeds) learn(brokers []kmsg.MetadataResponseBroker) {
	all := slices.Clone(s.listed)
	for _, b := range brokers {
		if addr := addressOf(b); len(all) < len(s.listed)+maxLearnt && !slices.Contains(all, addr) {
			all = append(all, addr)
		}
	}
	s.all.Store(&all)
}

// update gives the learnt addresses to a client that has met no broker, and
// takes them back once it has. It then tries only one seed for each round of
// its brokers, and that must be a listed one in case the cluster has moved.
func (s *seeds) update(client *kgo.Client) {
	// A client that is given a malformed address keeps those that it had.
	if all := s.all.Load(); all != nil && len(client.DiscoveredBrokers()) == 0 {
		_ = client.UpdateSeedBrokers(*all...)
	} else if len(client.SeedBrokers()) > len(s.listed) {
		_ = client.UpdateSeedBrokers(s.listed...)
	}
}

func addressOf(b kmsg.MetadataResponseBroker) string {
	return net.JoinHostPort(b.Host, strconv.Itoa(int(b.Port)))
}
