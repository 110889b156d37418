package mqtt

import (
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/eclipse/paho.golang/packets"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/mqtttest"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// scriptedBroker returns the URL of a broker that answers each message with the
// reason code in its body, for the codes that Mosquitto does not send. On the
// topic "flaky" it first hangs up as often as the body says.
func scriptedBroker(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	var hangUps atomic.Int32
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go answerWithCodes(conn, &hangUps)
		}
	}()
	return "mqtt://" + listener.Addr().String()
}

func answerWithCodes(conn net.Conn, hangUps *atomic.Int32) {
	defer conn.Close()
	conn = packets.NewThreadSafeConn(conn)
	for {
		packet, err := packets.ReadPacket(conn)
		if err != nil {
			return
		}
		none := &packets.Properties{}
		var answer io.WriterTo
		switch p := packet.Content.(type) {
		case *packets.Connect:
			answer = &packets.Connack{Properties: none}
		case *packets.Pubrel:
			answer = &packets.Pubcomp{PacketID: p.PacketID, Properties: none}
		case *packets.Publish:
			switch {
			case p.Topic == "flaky" && hangUps.Add(1) <= int32(p.Payload[0]):
				return
			case p.Topic == "flaky":
				answer = &packets.Puback{PacketID: p.PacketID, Properties: none}
			case p.Topic == "disconnect":
				answer = &packets.Disconnect{ReasonCode: p.Payload[0], Properties: none}
			case p.QoS == 1:
				answer = &packets.Puback{PacketID: p.PacketID, ReasonCode: p.Payload[0], Properties: none}
			default:
				answer = &packets.Pubrec{PacketID: p.PacketID, ReasonCode: p.Payload[0], Properties: none}
			}
		default:
			continue
		}
		_, _ = answer.WriteTo(conn)
	}
}

func answeredWith(topic string, code byte) sinks.Message {
	m := message(topic)
	m.Body = []byte{code}
	return m
}

// The codes are those of MQTT 5's sections 3.4.2.1 and 3.14.2.1, and 0xEE, which is none.
func TestReasonCodes(t *testing.T) {
	url := scriptedBroker(t)
	for _, qos := range []int{1, 2} {
		s := open(t, Config{URL: url, QoS: qos})
		for _, c := range []struct {
			topic string
			want  sinks.Outcome
			codes []byte
		}{
			{"t", sinks.Confirmed, []byte{0x00}},
			{"t", sinks.Refused, []byte{0x10, 0x87}},
			{"t", sinks.Invalid, []byte{0x90, 0x99}},
			{"t", sinks.PushedBack, []byte{0x80, 0x83, 0x91, 0x97, 0x89, 0xEE}},
			{"disconnect", sinks.Refused, []byte{0x00, 0x80, 0x81, 0x82, 0x83, 0x87, 0x8F, 0x94, 0x9A, 0xEE}},
			{"disconnect", sinks.Invalid, []byte{0x90, 0x95, 0x99}},
			{"disconnect", sinks.PushedBack, []byte{0x96, 0x97}},
			{"disconnect", sinks.Unknown, []byte{0x89, 0x8B, 0x8D, 0x8E, 0x93, 0x98, 0x9B, 0x9C, 0x9D, 0x9F, 0xA0}},
		} {
			for _, code := range c.codes {
				t.Run(fmt.Sprintf("QoS %d %s 0x%02X", qos, c.topic, code), func(t *testing.T) {
					requireResult(t, publish(t, s, answeredWith(c.topic, code))[0], c.want, fmt.Sprintf("0x%02X", code))
				})
			}
		}
	}
}

func TestAnUnlistedCodeIsChargedWhenTheTopicTakesOthers(t *testing.T) {
	results := publish(t, open(t, Config{URL: scriptedBroker(t)}), answeredWith("t", 0xEE), answeredWith("t", 0), answeredWith("other", 0xEE))
	requireResult(t, results[0], sinks.Refused, "0xEE")
	requireResult(t, results[1], sinks.Confirmed, "")
	requireResult(t, results[2], sinks.PushedBack, "0xEE")
}

func TestOnlyAMessageThatKeepsBreakingConnectionsIsCharged(t *testing.T) {
	requireResult(t, publish(t, open(t, Config{URL: scriptedBroker(t)}), answeredWith("flaky", 2))[0], sinks.Confirmed, "")
	requireResult(t, publish(t, open(t, Config{URL: scriptedBroker(t)}), answeredWith("flaky", 100), answeredWith("t", 0))[0], sinks.Refused, "this message alone")

	once := answeredWith("flaky", 1)
	once.AtMostOnce = true
	requireResult(t, publish(t, open(t, Config{URL: scriptedBroker(t)}), once)[0], sinks.PushedBack, "no answer")
}

func TestABrokerThatHangsUpOnEveryPublishCostsNothing(t *testing.T) {
	for _, m := range []sinks.Message{answeredWith("flaky", 255), answeredWith("disconnect", 0x80)} {
		s := open(t, Config{URL: scriptedBroker(t)})
		for range 2 {
			for _, r := range publish(t, s, m, m, m) {
				requireResult(t, r, sinks.PushedBack, "acknowledged nothing")
			}
		}
		requireResult(t, publish(t, s, answeredWith("t", 0))[0], sinks.Confirmed, "")
		requireResult(t, publish(t, s, m)[0], sinks.Refused, "this message alone")
		s.acknowledged.Store(new(time.Now().Add(-recently)))
		requireResult(t, publish(t, s, m)[0], sinks.PushedBack, "acknowledged nothing")
	}
}

// Mosquitto closes the connection over a topic of more than 200 levels.
func TestManyMessagesThatCloseTheConnectionAreAllChargedAndStopNoOthers(t *testing.T) {
	server := testenv.SharedMosquitto(t)
	s, sub := open(t, Config{URL: server.URL()}), mqtttest.Subscribe(t, server.Addr())
	bad := make([]sinks.Message, 40)
	for i := range bad {
		bad[i] = message(strings.Repeat("a/", 300))
	}
	for calls := 0; len(bad) > 0; calls++ {
		require.Less(t, calls, 6)
		results := publish(t, s, append(slices.Clip(bad), message(sub.Topic))...)
		requireResult(t, results[len(bad)], sinks.Confirmed, "")
		var left []sinks.Message
		for i, m := range bad {
			if results[i].Outcome != sinks.Refused {
				requireResult(t, results[i], sinks.PushedBack, "")
				left = append(left, m)
			}
		}
		bad = left
	}
}

func TestAFullQueueOnRabbitMQPushesBack(t *testing.T) {
	port, err := testenv.FreePort()
	require.NoError(t, err)
	addr := fmt.Sprint("127.0.0.1:", port)
	server, err := testenv.StartRabbitMQ(t.Context(), "mqtt.listeners.tcp.default = "+addr)
	require.NoError(t, err)
	defer server.Close()
	conn, err := amqp.Dial(server.URL())
	require.NoError(t, err)
	defer conn.Close()
	if version := fmt.Sprint(conn.Properties["version"]); strings.HasPrefix(version, "3.") {
		t.Skipf("this needs the MQTT 5 of RabbitMQ 4, not %s", version)
	}
	require.NoError(t, server.EnablePlugin(t.Context(), "rabbitmq_mqtt"))
	channel, err := conn.Channel()
	require.NoError(t, err)
	_, err = channel.QueueDeclare("q", true, false, false, false, amqp.Table{"x-max-length": 1, "x-overflow": "reject-publish"})
	require.NoError(t, err)
	require.NoError(t, channel.QueueBind("q", "q", "amq.topic", false, nil))

	s := open(t, Config{URL: "mqtt://" + addr, Credentials: func() (string, string, error) { return "guest", "guest", nil }})
	requireResult(t, publish(t, s, message("q"))[0], sinks.Confirmed, "")
	requireResult(t, publish(t, s, message("q"))[0], sinks.PushedBack, "0x83")
	_, ok, err := channel.Get("q", true)
	require.True(t, ok, err)
	requireResult(t, publish(t, s, message("q"))[0], sinks.Confirmed, "")
}
