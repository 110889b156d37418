package rabbitmq_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/rabbitmq"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

func header(name, value string) func(*sinks.Message) {
	return func(m *sinks.Message) { m.Headers = append(m.Headers, sinks.Header{Name: name, Value: value}) }
}

func TestConformance(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("x", 256)
	v := newVhost(t)
	queues := 0
	sinktest.Run(t, sinktest.Harness{
		KeepsHeaderID: true, Refuses: true, NoRoute: true, Networked: true,
		Invalid: map[string]func(*sinks.Message){
			"17 MiB body":       func(m *sinks.Message) { m.Body = make([]byte, 17<<20) },
			"200 KiB header":    header("big", strings.Repeat("x", 200<<10)),
			"long routing key":  func(m *sinks.Message) { m.Topic = long },
			"long exchange":     func(m *sinks.Message) { m.Exchange = long },
			"long type":         func(m *sinks.Message) { m.Type = long },
			"long content type": func(m *sinks.Message) { m.ContentType = long },
			"long header name":  header(long, "v"),
			"CC header":         header("CC", "other"),
			"BCC header":        header("BCC", "other"),
		},
		New: func(t *testing.T) sinktest.Fixture {
			queues++
			topic, proxy := fmt.Sprint("orders.", queues), testenv.NewProxy(t, broker.Addr())
			own := &vhost{Channel: v.Channel, t: t}
			own.queue(topic, nil)
			return sinktest.Fixture{
				Sink:  newSink(t, rabbitmq.Config{}, v.via(proxy.Addr())),
				Topic: topic, RefusedTopic: "unbound", Link: proxy,
				Receive: func(context.Context) (arrived []sinks.Message, _ error) {
					for _, d := range own.drain(topic) {
						arrived = append(arrived, fromWire(d))
					}
					return arrived, nil
				},
			}
		},
	})
}

func fromWire(d amqp.Delivery) sinks.Message {
	m := sinks.Message{ID: d.MessageId, Topic: d.RoutingKey, Body: d.Body, Type: d.Type, ContentType: d.ContentType}
	for name, value := range d.Headers {
		if name == sinks.HeaderKey {
			m.Key, m.HasKey = value.(string), true
		} else {
			header(name, value.(string))(&m)
		}
	}
	return m
}

func TestMessagesArePersistentAndTakeTheirOwnExchange(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", amqp.Table{"x-queue-type": "quorum"})
	require.NoError(t, v.QueueBind("q", "q", "amq.direct", false, nil))
	require.NoError(t, v.QueueBind("q", "q", "amq.topic", false, nil))
	batch := messages(4, "q")
	batch[1].Exchange, batch[2].Exchange, batch[3].Exchange = "amq.default", "amq.topic", "outbox"
	deliver(t, newSink(t, rabbitmq.Config{Exchange: "amq.direct"}, v.url), batch)

	exchanges := map[string]string{}
	for _, d := range v.drain("q") {
		exchanges[d.MessageId] = d.Exchange
		require.Equal(t, amqp.Persistent, d.DeliveryMode)
		require.WithinDuration(t, batch[0].CreatedAt, d.Timestamp, 2*time.Second)
	}
	require.Equal(t, map[string]string{
		batch[0].ID: "amq.direct", batch[1].ID: "", batch[2].ID: "amq.topic", batch[3].ID: "outbox",
	}, exchanges)
}

func TestReturnedMessagesAreNeverConfirmed(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("bound", nil)
	sink := newSink(t, rabbitmq.Config{}, v.url)
	batch := messages(1000, "bound")
	var returned []sinks.Message
	for i := 1; i < len(batch); i += 2 {
		batch[i].Topic = "later"
		returned = append(returned, batch[i])
	}
	for pair := range slices.Chunk(publish(sink, batch), 2) {
		requireAll(t, sinks.Confirmed, "", pair[:1])
		requireAll(t, sinks.Refused, "NO_ROUTE", pair[1:])
	}
	require.Len(t, v.drain("bound"), 500)
	requireAll(t, sinks.Refused, "NO_ROUTE", publish(sink, messages(2500, "later")))

	v.queue("later", nil)
	deliver(t, sink, returned)
	require.Equal(t, idsOf(returned), v.drainIDs("later"))
}

func TestAReturnFromAHeadersExchangeIsNotTheRoutes(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", nil)
	require.NoError(t, v.ExchangeDeclare("regions", "headers", true, false, false, false, nil))
	require.NoError(t, v.QueueBind("q", "", "regions", false, amqp.Table{"region": "eu"}))
	batch := messages(4, "q")
	for i := range batch {
		batch[i].Exchange = "regions"
	}
	header("region", "eu")(&batch[0])
	header("region", "eu")(&batch[1])
	batch[3].Exchange = "amq.headers"

	results := publish(newSink(t, rabbitmq.Config{}, v.url), batch)
	requireAll(t, sinks.Confirmed, "", results[:2])
	requireAll(t, sinks.Refused, "NO_ROUTE", results[2:])
	require.NotErrorIs(t, results[2].Err, sinks.ErrNoRoute)
	require.NotErrorIs(t, results[3].Err, sinks.ErrNoRoute)
}

func TestAllowUnrouted(t *testing.T) {
	t.Parallel()
	sink := newSink(t, rabbitmq.Config{AllowUnrouted: []string{"audit.#", " *.debug ", "#.a.#.z"}}, newVhost(t).url)
	for _, topic := range []string{"audit", "audit.x.y", "orders.debug", "a.z", "x.a.z.y.a.z"} {
		deliver(t, sink, messages(1, topic))
	}
	for _, topic := range []string{"audits", "debug", "x.y.debug", "a.z.y", "z.a"} {
		requireAll(t, sinks.Refused, "NO_ROUTE", publish(sink, messages(1, topic)))
	}
}

func TestLimitsAreExact(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", nil)
	sink := newSink(t, rabbitmq.Config{}, v.url)
	const fullFrame = 131064 - 27 - 37 - 7 // less the fixed fields, the id and the header's own
	batch := messages(4, "q")
	batch[0].Body, batch[2].Body = make([]byte, maxBody), make([]byte, maxBody+1)
	header("h", strings.Repeat("x", fullFrame))(&batch[1])
	header("h", strings.Repeat("x", fullFrame+1))(&batch[3])
	results := publish(sink, batch)
	requireAll(t, sinks.Confirmed, "", results[:2])
	requireAll(t, sinks.Invalid, "max_message_size is 16777216", results[2:3])
	requireAll(t, sinks.Invalid, "frames hold 131064", results[3:])
	require.ElementsMatch(t, idsOf(batch[:2]), v.drainIDs("q"))
}

func TestChannelErrorsAreChargedToTheirMessages(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("good", nil)
	require.NoError(t, v.ExchangeDeclare("inner", "topic", true, false, true, false, nil))
	url := v.user(v.name, "secret", "^(outbox|inner|missing.*)$")
	api(t, http.MethodPut, "topic-permissions/"+v.name+"/"+v.name, `{"exchange":"outbox","write":"^good$","read":"^$"}`)

	for _, c := range []struct {
		name, reason string
		count        int
		spoil        func(m *sinks.Message)
		maxCopies    int
	}{
		{"missing exchange", "no exchange 'missing'", 1000, func(m *sinks.Message) { m.Exchange = "missing" }, 1},
		{"many missing exchanges", "no exchange 'missing", 200, func(m *sinks.Message) { m.Exchange = "missing" + m.ID }, 1},
		{"no permission", "access to exchange 'amq.topic'", 1000, func(m *sinks.Message) { m.Exchange = "amq.topic" }, 1},
		{"internal exchange", "internal exchange 'inner'", 1000, func(m *sinks.Message) { m.Exchange = "inner" }, 1},
		{"forbidden topic", "access to topic 'bad'", 1000, func(m *sinks.Message) { m.Topic = "bad" }, 2},
		{"many forbidden topics", "access to topic 'bad", 200, func(m *sinks.Message) { m.Topic = "bad" + m.ID }, 8},
	} {
		t.Run(c.name, func(t *testing.T) {
			dials := 0
			sink := newSink(t, rabbitmq.Config{RefreshURLs: func() ([]string, error) {
				dials++
				return []string{url}, nil
			}}, url)
			before, bad, after := messages(50, "good"), messages(c.count, "good"), messages(50, "good")
			for i := range bad {
				c.spoil(&bad[i])
			}
			results := publish(sink, slices.Concat(before, bad, after))
			requireAll(t, sinks.Confirmed, "", slices.Concat(results[:50], results[50+c.count:]))
			requireAll(t, sinks.Refused, c.reason, results[50:50+c.count])
			require.ErrorIs(t, results[50].Err, sinks.ErrNoRoute)
			requireAll(t, sinks.Refused, c.reason, publish(sink, bad))

			copies := map[string]int{}
			for _, id := range v.drainIDs("good") {
				copies[id]++
				require.LessOrEqual(t, copies[id], c.maxCopies)
			}
			require.Len(t, copies, 100)
			require.Equal(t, 1, dials, "a bad message cost the connection")
		})
	}
}

func TestOnlyTheOutboxExchangeIsDeclared(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	writer := newSink(t, rabbitmq.Config{}, v.user(v.name, "secret", ".*"))
	requireAll(t, sinks.Refused, "outbox", publish(writer, messages(100, "q")))
	other := newSink(t, rabbitmq.Config{Exchange: "other"}, v.url)
	requireAll(t, sinks.Refused, "no exchange 'other'", publish(other, messages(1, "q")))

	require.NoError(t, newSink(t, rabbitmq.Config{}, v.url).Ready(t.Context()))
	require.NoError(t, v.ExchangeDeclarePassive("outbox", "topic", true, false, false, false, nil))
	v.queue("q", nil) // fails unless the exchange is a durable topic exchange
	deliver(t, writer, messages(1, "q"))
	deliver(t, newSink(t, rabbitmq.Config{}, v.user(v.name, "secret", ".*")), messages(1, "q"))
}

func TestFullQueuePushesBack(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("full", amqp.Table{"x-max-length": 3, "x-overflow": "reject-publish"})
	v.queue("healthy", nil)
	sink := newSink(t, rabbitmq.Config{}, v.url)

	ordered := messages(20, "full")
	var arrived []string
	pushedBack := 0
	for next := 0; next < len(ordered); {
		results := publish(sink, append(messages(5, "healthy"), ordered[next]))
		requireAll(t, sinks.Confirmed, "", results[:5])
		if results[5].Outcome == sinks.Confirmed {
			next++
			continue
		}
		requireAll(t, sinks.PushedBack, "full", results[5:])
		pushedBack++
		d, ok, err := v.Get("full", true)
		require.NoError(t, err)
		require.True(t, ok)
		arrived = append(arrived, d.MessageId)
	}
	require.Equal(t, 17, pushedBack)
	require.Equal(t, idsOf(ordered), append(arrived, v.drainIDs("full")...))
}

// A suspended queue process is as silent as a quorum queue without a majority.
func TestSilentQueueHoldsUpOnlyItsOwnMessages(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("silent", amqp.Table{"x-queue-type": "quorum"})
	v.queue("healthy", nil)
	sink := newSink(t, rabbitmq.Config{}, v.url)
	deliver(t, sink, slices.Concat(messages(1, "healthy"), messages(1, "silent")))

	ctl(t, "eval", fmt.Sprintf("sys:suspend('%s_silent').", v.name))
	mixed := slices.Concat(messages(600, "silent"), messages(400, "healthy"))
	// One call is enough, unless the machine is so slow that both queues look stuck.
	eventually(t, "the healthy queue's messages are confirmed", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 15*time.Second)
		defer cancel()
		results := sink.Publish(ctx, mixed)
		if slices.ContainsFunc(results[600:], func(r sinks.Result) bool { return r.Err != nil }) || ctx.Err() != nil {
			t.Log("the call must be repeated")
			return false
		}
		requireAll(t, sinks.PushedBack, "does not confirm", results[:600])
		return true
	})
	require.Subset(t, v.drainIDs("healthy"), idsOf(mixed[600:]))

	ctl(t, "eval", fmt.Sprintf("sys:resume('%s_silent').", v.name))
	eventually(t, "the queue takes messages again", func() bool {
		return publish(sink, messages(1, "silent"))[0].Outcome == sinks.Confirmed
	})
}

// Some of these crash the channel's process in some versions of the broker,
// which then closes the whole connection.
func TestOddMessagesGetAnAnswerAndSpareTheirNeighbours(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", amqp.Table{"x-queue-type": "quorum"})
	sink := newSink(t, rabbitmq.Config{}, v.url+"?channel_max=2")
	for name, spoil := range map[string]func(*sinks.Message){
		"x-death":            header("x-death", "text"),
		"x-delivery-count":   header("x-delivery-count", "text"),
		"empty header name":  header("", "text"),
		"header not UTF-8":   header("x-\xff", "\xff"),
		"topic not UTF-8":    func(m *sinks.Message) { m.Topic = "\xff" },
		"exchange not UTF-8": func(m *sinks.Message) { m.Exchange = "\xff" },
		"long exchange name": func(m *sinks.Message) { m.Exchange = strings.Repeat("é", 127) },
		"direct reply":       func(m *sinks.Message) { m.Exchange, m.Topic = "amq.default", "amq.rabbitmq.reply-to.!.!" },
		"old direct reply":   func(m *sinks.Message) { m.Exchange, m.Topic = "amq.default", "amq.rabbitmq.reply-to.AAAA.AAAA" },
	} {
		batch := messages(21, "q")
		spoil(&batch[10])
		results := publish(sink, batch)
		t.Log(name, results[10])
		require.NotEqual(t, sinks.Unknown, results[10].Outcome, "%s: %v", name, results[10].Err)
		requireAll(t, sinks.Confirmed, "", slices.Concat(results[:10], results[11:]))
	}
}

// Not parallel: the limit holds for the whole broker.
func TestSizeLimitIsLearnedAndNotKept(t *testing.T) {
	setLimit := func(size int) { // versions differ in where they look
		ctl(t, "eval", fmt.Sprintf(
			"application:set_env(rabbit, max_message_size, %[1]d), persistent_term:put(max_message_size, %[1]d).", size))
	}
	v := newVhost(t)
	v.queue("q", nil)
	sink := newSink(t, rabbitmq.Config{}, v.url)
	batch := messages(1000, "q")
	for i := range batch[50:] {
		batch[50+i].Body = make([]byte, 1025+i)
	}

	setLimit(1024)
	results := publish(sink, batch)
	setLimit(maxBody)
	requireAll(t, sinks.Confirmed, "", results[:50])
	requireAll(t, sinks.Invalid, "max_message_size is 1024", results[50:])
	require.LessOrEqual(t, len(v.drain("q")), 100, "more than one duplicate each")

	eventually(t, "the raised limit applies", func() bool { // an open channel keeps the old one
		return publish(sink, batch[999:])[0].Outcome == sinks.Confirmed
	})
	deliver(t, sink, batch[50:])
}
