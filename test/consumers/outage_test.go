//go:build faults

package consumers

import (
	"context"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// Not parallel, because consumer_timeout is a setting of the whole node.
func TestRabbitMQDatabaseOutageSparesTheDeliveryLimit(t *testing.T) {
	setTimeout := func(milliseconds string) {
		_, err := testenv.SharedRabbitMQ(t).Ctl(context.Background(), "eval",
			"[application:set_env(rabbit, Name, "+milliseconds+") || Name <- [consumer_timeout, channel_tick_interval]].")
		require.NoError(t, err)
	}
	q := newQueue(t, amqp.Table{"x-delivery-limit": 2})
	r := newRig(t, q)
	var database *testenv.Proxy
	r.spec.Database, database = throughProxy(t, r.spec.Database)
	database.Refuse(true)
	q.publish(rounds(0, 5)...)

	func() {
		setTimeout("100")
		defer setTimeout("1800000")
		p := r.start(nil)
		r.awaitLog(p, "PRECONDITION_FAILED - delivery acknowledgement")
		time.Sleep(2 * time.Second) // enough to pass the limit, for a consumer that subscribed again
		assert.Equal(t, 1, strings.Count(p.Log(), "consuming from"))
	}()
	database.Refuse(false)
	r.finishInOrder(5)
}

func TestOrderSurvivesReconnects(t *testing.T) {
	onBothBrokers(t, func(t *testing.T, s source) {
		r := newRig(t, s)
		var proxy *testenv.Proxy
		if q, ok := s.(*queue); ok {
			dead, refusing := throughProxy(t, q.url)
			refusing.Refuse(true)
			r.spec.URLs = []string{dead, ""}
			r.spec.URLs[1], proxy = throughProxy(t, q.url)
		} else {
			proxy = testenv.NewProxy(t, r.spec.Brokers[0])
			r.spec.Via = proxy.Addr()
		}
		proxy.Refuse(true)
		p := r.start(nil)
		r.awaitLog(p, "WARN")
		proxy.Refuse(false)
		for n := 0; n < 60; n += 20 {
			s.publish(rounds(n, n+20)...)
			r.awaitCount("effects", n*len(keys)+1)
			proxy.Cut()
		}
		r.finishInOrder(60)
		assert.NotContains(t, p.Log(), "guest")
	})
}

func TestStopsWhileTheBrokerIsSilent(t *testing.T) {
	onBothBrokers(t, func(t *testing.T, s source) {
		r := newRig(t, s)
		var proxy *testenv.Proxy
		if q, ok := s.(*queue); ok {
			r.spec.URLs[0], proxy = throughProxy(t, q.url)
		} else {
			proxy = testenv.NewProxy(t, r.spec.Brokers[0])
			r.spec.Via, r.spec.Instance = proxy.Addr(), ""
		}
		s.publish(keyed("a1")...)
		p := r.start(script{"a1": awaitStop})
		r.awaitLog(p, string(awaitStop))
		proxy.Freeze()
		r.stop(p)
		assert.Equal(t, []string{"a1"}, r.effects())
	})
}
