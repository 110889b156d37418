package mqtt

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/mqtttest"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

func writeFile(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestConformance(t *testing.T) {
	server := startBroker(t, "max_packet_size 200000", "acl_file "+writeFile(t, "topic readwrite orders/#\n"))
	t.Cleanup(func() {
		if log := server.Log(); t.Failed() {
			t.Log(log[max(0, len(log)-2000):])
		}
	})
	for _, qos := range []int{1, 2} {
		t.Run(fmt.Sprint("QoS ", qos), func(t *testing.T) {
			t.Parallel()
			sinktest.Run(t, sinktest.Harness{
				SingleLineHeaders: true, Refuses: true, NoRoute: true, Networked: true,
				New: func(t *testing.T) sinktest.Fixture {
					sub, link := mqtttest.Subscribe(t, server.Addr()), testenv.NewProxy(t, server.Addr())
					return sinktest.Fixture{
						Sink:  open(t, Config{URL: "mqtt://" + link.Addr(), QoS: qos}),
						Topic: sub.Topic, RefusedTopic: "forbidden", Receive: sub.Drain, Link: link,
					}
				},
				Invalid: map[string]func(*sinks.Message){
					"oversize":     func(m *sinks.Message) { m.Body = make([]byte, 200_000) },
					"wildcard":     func(m *sinks.Message) { m.Topic += "/#" },
					"long header":  func(m *sinks.Message) { m.Headers[0].Value = strings.Repeat("x", 1<<16) },
					"line break":   func(m *sinks.Message) { m.Key += "\n" },
					"noncharacter": func(m *sinks.Message) { m.ContentType = "\uffff" },
				},
			})
		})
	}
}

func TestNoSubscriberIsRefusedUnlessAllowed(t *testing.T) {
	url := testenv.SharedMosquitto(t).URL()
	s := open(t, Config{URL: url, AllowUnrouted: []string{"audit/#", "shop/+/seen"}})
	for topic, want := range map[string]sinks.Outcome{
		"audit": sinks.Confirmed, "audit/a/b": sinks.Confirmed, "shop/7/seen": sinks.Confirmed,
		"auditor": sinks.Refused, "shop/seen": sinks.Refused, "shop/7/seen/x": sinks.Refused,
	} {
		requireResult(t, publish(t, s, message(topic))[0], want, "no matching subscribers")
	}
	// The docs and the doctor warn of this.
	requireResult(t, publish(t, open(t, Config{URL: url, QoS: 2}), message("nobody"))[0], sinks.Confirmed, "")
}

func TestALimitThatTheBrokerDoesNotAnnounce(t *testing.T) {
	server := startBroker(t, "message_size_limit 10")
	topic := mqtttest.Subscribe(t, server.Addr()).Topic
	large := message(topic)
	large.Body = make([]byte, 11)
	results := publish(t, open(t, Config{URL: server.URL()}), large, message(topic))
	requireResult(t, results[0], sinks.Invalid, "packet too large")
	requireResult(t, results[1], sinks.Confirmed, "")
}

// Mosquitto closes the connection over a topic of more than 200 levels.
func TestAMessageThatClosesTheConnectionHoldsUpNoOther(t *testing.T) {
	server := testenv.SharedMosquitto(t)
	for _, once := range []bool{false, true} {
		sub := mqtttest.Subscribe(t, server.Addr())
		batch := make([]sinks.Message, 60)
		for i := range batch {
			batch[i] = message(sub.Topic)
			batch[i].AtMostOnce = once
		}
		batch[30].Topic = strings.Repeat("a/", 300)
		results := publish(t, open(t, Config{URL: server.URL()}), batch...)
		arrived, err := sub.Drain(t.Context())
		require.NoError(t, err)
		copies := map[string]int{}
		for _, m := range arrived {
			copies[m.ID]++
		}
		for i, r := range results {
			switch {
			case once:
				assert.LessOrEqual(t, copies[batch[i].ID], 1)
				assert.Equal(t, r.Outcome == sinks.Confirmed, r.Err == nil)
			case i == 30:
				assert.Equal(t, sinks.Refused, r.Outcome, r.Err)
			default:
				requireResult(t, r, sinks.Confirmed, "")
				assert.Positive(t, copies[batch[i].ID])
			}
		}
	}
}

func TestPacketSizeIsExact(t *testing.T) {
	for _, size := range []int{0, 40, 127, 16_300, 16_384, 3 << 20} {
		m := sinks.Message{ID: "1", Topic: "t", ContentType: "a/b", HasKey: true, Key: strings.Repeat("k", size%999), Body: make([]byte, size)}
		packet := packetOf(&m, 1)
		var wire strings.Builder
		_, err := packet.Packet().WriteTo(&wire)
		require.NoError(t, err)
		assert.Equal(t, wire.Len(), packetSize(packet))
	}
}

func TestTLSAndLogin(t *testing.T) {
	certs, err := testenv.NewCerts(t.TempDir())
	require.NoError(t, err)
	passwords := writeFile(t, "relay:hunter2\n")
	require.NoError(t, exec.Command("mosquitto_passwd", "-U", passwords).Run())
	server := startBroker(t, "cafile "+certs.CAFile, "certfile "+certs.ServerCertFile, "keyfile "+certs.ServerKeyFile,
		"require_certificate true", "password_file "+passwords, "max_qos 1")
	password := "wrong"
	cfg := Config{
		URL: "MQTTS://" + server.Addr(), TLS: certs.ClientTLS(), AllowUnrouted: []string{"#"},
		Credentials: func() (string, string, error) { return "relay", password, nil },
	}
	s := open(t, cfg)
	requireResult(t, publish(t, s, message("t"))[0], sinks.Unknown, "refused the login")
	sinktest.Finds(t, s, nil, `^failure login: .*not authorized.*RELAY_MQTT_PASSWORD`)

	password = "hunter2"
	requireResult(t, publish(t, s, message("t"))[0], sinks.Confirmed, "")
	sinktest.Finds(t, s, []sinks.Route{{Topic: "t"}, {Topic: "a/+"}}, `^ok login: MQTT 5 .*QoS 1`, `^failure topic: "a/\+".*wildcards`)

	cfg.QoS = 2
	sinktest.Finds(t, open(t, cfg), nil, `^failure login: .*its highest is 1; Lower RELAY_MQTT_QOS`)
	cfg.TLS = nil
	sinktest.Finds(t, open(t, cfg), nil, `^failure login: .*certificate`)
	sinktest.Finds(t, open(t, Config{URL: testenv.SharedMosquitto(t).URL(), QoS: 2}), nil, `^ok login`, `^warning qos`)
}

func TestBadSettingsAreNamedWithoutSecrets(t *testing.T) {
	for want, configs := range map[string][]Config{
		"the URL must be": {{}, {URL: "host:1883"}, {URL: "mqtt://u:hunter2@host"}, {URL: "mqtt://u:1/hunter2@host"}, {URL: "ws://host"}},
		"QoS":             {{URL: "mqtt://host", QoS: 3}},
		"whole levels":    {{URL: "mqtt://host", AllowUnrouted: []string{"audit.#"}}, {URL: "mqtt://host", AllowUnrouted: []string{"#/a"}}},
	} {
		for _, cfg := range configs {
			_, err := New(cfg)
			require.ErrorContains(t, err, want)
			assert.NotContains(t, err.Error(), "hunter2")
		}
	}
}
