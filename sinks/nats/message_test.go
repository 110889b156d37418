package nats

import (
	"strconv"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/natstest"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestATopicIsNeverACommand(t *testing.T) {
	t.Parallel()
	_, js := onShared(t)
	s := open(t, Config{URL: testenv.SharedNATS(t).URL(), InboxPrefix: "replies.relay"})
	stream := natstest.NewStream(t, js, jetstream.StreamConfig{})
	var want []string
	for _, suffix := range []string{"", ".注文", ".a*b>", ".$JS", `."it's"`, "." + strings.Repeat("x", maxSubject-len(stream.Topic)-1)} {
		m := message(stream.Topic + suffix)
		requireSent(t, s, m)
		want = append(want, m.ID)
	}
	for reason, topics := range map[string][]string{
		"own commands": {
			"$JS.API.STREAM.PURGE." + stream.Name, "$JS.API.STREAM.DELETE." + stream.Name, "$SYS.REQ.SERVER.PING", "$KV.bucket.key",
			"_INBOX.x", "_INBOX_billing.x", "_R_.x", "replies.relay.x",
		},
		"cannot have": {"", ".", "a.", ".a", "a..b", "*", "a.>", "a.*.b", "a b", "a\tb", "a\r\nPING", "a\u00a0b", "a\x00", "a\xff"},
		"may have":    {strings.Repeat("x", maxSubject+1)},
	} {
		for _, topic := range topics {
			m := message(topic)
			m.Body = nil
			requireResult(t, publish(t, s, m)[0], sinks.Invalid, reason)
		}
	}
	assert.Equal(t, want, stored(t, stream))
}

func TestAHeaderArrivesUnchangedOrIsNamed(t *testing.T) {
	t.Parallel()
	s, js := onShared(t)
	stream := natstest.NewStream(t, js, jetstream.StreamConfig{AllowRollup: true})
	good := message(stream.Topic)
	good.Headers = []sinks.Header{
		{Name: "Status", Value: "404"}, {Name: "client", Value: "Nats-Go 1.5"}, {Name: "a.b_c$", Value: "x:\ty\x1b"}, {Name: "natsy", Value: "\u00a0"},
	}
	requireSent(t, s, good)
	for reason, headers := range map[string][][2]string{
		"commands to the server": {{"Nats-Rollup", "all"}, {"Nats-Expected-Stream", "other"}, {"nats-ttl", "1s"}},
		"take for that header":   {{"X-Nats-Rollup", "all"}, {"note", "Nats-Rollup: all"}, {"note", "see Nats-Msg-Id"}},
		"printable ASCII":        {{"", "x"}, {"a b", "x"}, {"a:b", "x"}, {"a/b", "x"}, {"ключ", "x"}, {"a\r\nb", "x"}},
		"cannot carry":           {{"note", "a\nb"}, {"note", "a\r"}, {"note", " a"}, {"note", "a\t"}},
		"notice from the server": {{"Status", "404"}},
	} {
		for _, h := range headers {
			m := message(stream.Topic)
			m.Body, m.Headers = nil, []sinks.Header{{Name: h[0], Value: h[1]}}
			result := publish(t, s, m)[0]
			requireResult(t, result, sinks.Invalid, reason)
			assert.ErrorContains(t, result.Err, "header "+strconv.Quote(h[0]))
		}
	}
	arrived, err := stream.Drain(t.Context())
	require.NoError(t, err)
	require.Len(t, arrived, 1)
	assert.ElementsMatch(t, good.Headers, arrived[0].Headers)
}
