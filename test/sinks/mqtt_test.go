//go:build faults

package sinks

import (
	"testing"
	"time"

	"github.com/cloudevents/sdk-go/v2/binding/format"
	"github.com/cloudevents/sdk-go/v2/binding/spec"
	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/eclipse/paho.golang/paho"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/mqtttest"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func rigOnMQTT(t *testing.T, sub *mqtttest.Subscriber, addr string) *rig.Rig {
	return rig.OnTopic(t, sub.Topic, sub.Drain, "RELAY_SINK=mqtt", "RELAY_MQTT_URL=mqtt://"+addr)
}

func TestKilledRelaysLoseAndReorderNothingOnMQTT(t *testing.T) {
	addr := testenv.SharedMosquitto(t).Addr()
	link := testenv.NewProxy(t, addr)
	assert.Positive(t, rigOnMQTT(t, mqtttest.Subscribe(t, addr), link.Addr()).SurviveKills(link).Duplicates)
}

func TestOneDestinationsOutageDoesNotHoldUpAnother(t *testing.T) {
	healthy := testenv.SharedMosquitto(t)
	failing, err := testenv.StartMosquitto(t.Context())
	require.NoError(t, err)
	t.Cleanup(failing.Close)
	sub := mqtttest.Subscribe(t, healthy.Addr())
	r := rigOnMQTT(t, sub, healthy.Addr())
	r.Start()
	// The long claim outlasts the test, so a lock that it held would be noticed.
	other := r.Start("RELAY_DESTINATION=other", "RELAY_MQTT_URL="+failing.URL(), "RELAY_MQTT_ALLOW_UNROUTED=#", "RELAY_CLAIM_TIMEOUT=1h")
	// The same topic and keys, ahead of the healthy destination's rows.
	writeOther := func() {
		r.Exec(`INSERT INTO outbox.messages (destination, topic, key, payload)
			SELECT 'other', $1, 'k' || n % 10, 'x' FROM generate_series(1, 50) n`, r.Topic)
	}
	const waiting = `destination = 'other' AND status <> 'sent'`
	requireFlow := func() {
		r.Commit(rig.Spread(100, "k", 10)...)
		r.AwaitRows(0, `destination = 'default' AND status <> 'sent'`)
	}
	writeOther()
	r.AwaitRows(0, waiting)

	require.NoError(t, failing.Freeze())
	writeOther()
	rig.Await(t, "a claim that waits for the frozen broker", func() bool { return r.HoldsClaim(other) })
	requireFlow()
	require.True(t, r.HoldsClaim(other))

	require.NoError(t, failing.Kill())
	other.AwaitUnready("MQTT")
	writeOther()
	requireFlow()
	require.Equal(t, 100, r.Count(waiting))

	require.NoError(t, failing.Start(t.Context()))
	r.AwaitRows(0, waiting)
	assert.Equal(t, 200, r.Audit(0).Arrived)
	assert.Zero(t, r.Count(`attempts > 0`))
}

// eventOf follows the MQTT binding, with the SDK's attributes and JSON format.
func eventOf(t *testing.T, p *paho.Publish) (e event.Event, structured bool) {
	if f := format.Lookup(p.Properties.ContentType); f != nil {
		require.NoError(t, f.Unmarshal(p.Payload, &e))
		return e, true
	}
	specs := spec.WithPrefix("")
	version := specs.Version(p.Properties.User.Get(specs.PrefixedSpecVersionName()))
	require.NotNil(t, version)
	e = event.Event{Context: version.NewContext(), DataEncoded: p.Payload}
	for _, property := range p.Properties.User {
		if attribute := version.Attribute(property.Key); attribute != nil {
			require.NoError(t, attribute.Set(e.Context, property.Value))
		}
	}
	e.SetDataContentType(p.Properties.ContentType)
	return e, false
}

func TestTheCloudEventsSDKReadsBothModes(t *testing.T) {
	for _, mode := range []string{"cloudevents", "cloudevents-json"} {
		t.Run(mode, func(t *testing.T) {
			addr := testenv.SharedMosquitto(t).Addr()
			sub := mqtttest.Subscribe(t, addr)
			r := rigOnMQTT(t, sub, addr)
			rows := []rig.Row{
				{Key: "k", Type: "order.paid", ContentType: "application/json", Text: new(`{"b": 1}`), Headers: map[string]any{"ce_subject": "order-1"}},
				{Key: "k", ContentType: "application/octet-stream", Binary: []byte{0xff, 0}, Headers: map[string]any{"type": "x", "time": "noon", "source": "y"}},
			}
			ids := r.Commit(rows...)
			r.Start("RELAY_FORMAT="+mode, "RELAY_CLOUDEVENTS_SOURCE=/shop")
			r.AwaitRows(len(rows), `status = 'sent'`)
			arrived, err := sub.Read(t.Context())
			require.NoError(t, err)
			require.Len(t, arrived, len(rows))
			for i, want := range [][]string{{"order.paid", "order-1"}, {r.Topic, ""}} {
				for _, property := range arrived[i].Properties.User {
					assert.Len(t, arrived[i].Properties.User.GetAll(property.Key), 1, property.Key)
				}
				e, structured := eventOf(t, arrived[i])
				require.NoError(t, e.Validate())
				assert.Equal(t, mode == "cloudevents-json", structured)
				assert.Equal(t, append(want, ids[i], "/shop", rows[i].ContentType), []string{e.Type(), e.Subject(), e.ID(), e.Source(), e.DataContentType()})
				assert.Equal(t, rows[i].Body(), e.Data())
				assert.True(t, e.Time().Equal(rig.Value[time.Time](r, `SELECT created_at FROM outbox.messages WHERE id = $1`, ids[i])))
			}
		})
	}
}
