package rabbitmq_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/rabbitmq"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

// The broker refuses a forbidden topic, and each case takes the place of that answer.
func TestEveryCloseHasAnOutcome(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("good", nil)
	url := v.user(v.name, "secret", "^outbox$")
	api(t, http.MethodPut, "topic-permissions/"+v.name+"/"+v.name, `{"exchange":"outbox","write":"^good$","read":"^$"}`)

	for _, c := range []struct {
		method string
		code   uint16
		text   string
		want   sinks.Outcome
	}{
		{channelClose, 311, "CONTENT_TOO_LARGE", sinks.Refused},
		{channelClose, 403, "ACCESS_REFUSED - in other words", sinks.Refused},
		{channelClose, 403, "ACCESS_REFUSED - write access to exchange 'outbox' in vhost '/' refused for user 'u', " +
			"backend rabbit_auth_backend_ldap returned an error: ldap_connect_error", sinks.Unknown},
		{channelClose, 403, "ACCESS_REFUSED - access to exchange 'outbox' in vhost '/' refused for user 'u', " +
			"backend rabbit_auth_backend_oauth2 returned an error: Provided JWT token has expired", sinks.Unknown},
		{channelClose, 404, "NOT_FOUND - Stream not found", sinks.Refused},
		{channelClose, 405, "RESOURCE_LOCKED", sinks.Refused},
		{channelClose, 406, "PRECONDITION_FAILED - invalid message", sinks.Refused},
		{channelClose, 406, "PRECONDITION_FAILED - message size 4 is larger than configured max size 3", sinks.Invalid},
		{channelClose, 499, "never seen", sinks.Refused},
		{connectionClose, 200, "a proxy says goodbye", sinks.Refused},
		{connectionClose, 320, "CONNECTION_FORCED - shutdown", sinks.Unknown},
		{connectionClose, 501, "FRAME_ERROR", sinks.Refused},
		{connectionClose, 502, "SYNTAX_ERROR", sinks.Refused},
		{connectionClose, 505, "UNEXPECTED_FRAME", sinks.Refused},
		{connectionClose, 506, "RESOURCE_ERROR - Stream coordinator unavailable", sinks.PushedBack},
		{connectionClose, 530, "NOT_ALLOWED", sinks.Refused},
		{connectionClose, 540, "NOT_IMPLEMENTED", sinks.Refused},
		{connectionClose, 541, "INTERNAL_ERROR", sinks.Refused},
		{connectionClose, 599, "never seen", sinks.Refused},
	} {
		t.Run(fmt.Sprintf("%d %.30s", c.code, c.text), func(t *testing.T) {
			proxy := meddle(t, func(f frame) frame {
				if f.is(channelClose) && bytes.Contains(f, []byte("topic 'bad'")) {
					return f.closing(c.method, c.code, c.text)
				}
				return f
			})
			sink := newSink(t, rabbitmq.Config{}, strings.Replace(url, broker.Addr(), proxy, 1))
			batch := messages(3, "good")
			batch[0].Body, batch[1].Topic, batch[2].Body = nil, "bad", nil
			results := publish(sink, batch)
			require.Equal(t, c.want.String(), results[1].Outcome.String(), results[1].Err)
			if c.want != sinks.Unknown {
				requireAll(t, sinks.Confirmed, "", []sinks.Result{results[0], results[2]})
			}
			deliver(t, sink, batch[:1])
		})
	}
}

// RabbitMQ 4 crashes on wording its refusal of this name, and closes the connection.
func TestAnExchangeThatBreaksTheConnectionIsRefusedForAllItsMessages(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", nil)
	dials := 0
	sink := newSink(t, rabbitmq.Config{RefreshURLs: func() ([]string, error) { dials++; return []string{v.url}, nil }}, v.url)
	bad, good := messages(1000, "q"), messages(20, "q")
	for i := range bad {
		bad[i].Exchange = strings.Repeat("é", 127)
	}
	results := publish(sink, slices.Concat(bad, good))
	requireAll(t, sinks.Refused, "", results[:1000])
	require.ErrorIs(t, results[999].Err, sinks.ErrNoRoute)
	requireAll(t, sinks.Confirmed, "", results[1000:])
	require.Subset(t, v.drainIDs("q"), idsOf(good))
	require.LessOrEqual(t, dials, 5)
}

// The client hangs up on a returned message with more than 8,192 headers.
func TestAMessageThatTheClientCannotReadBackIsCharged(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", nil)
	batch := messages(3, "q")
	batch[1].Topic = "unbound"
	for i := range 8200 {
		header(strconv.Itoa(i), "")(&batch[1])
	}
	results := publish(newSink(t, rabbitmq.Config{}, v.url), batch)
	requireAll(t, sinks.Refused, "this message alone", results[1:2])
	requireAll(t, sinks.Confirmed, "", []sinks.Result{results[0], results[2]})
}

func TestManyMessagesThatCutTheConnectionAreAllChargedAndStopNoOthers(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", nil)
	sink := newSink(t, rabbitmq.Config{}, v.via(meddle(t, func(f frame) frame {
		if bytes.Contains(f, []byte("poison")) {
			return nil
		}
		return f
	})))
	bad := messages(40, "other")
	for i := range bad {
		bad[i].Body = []byte("poison")
	}
	for calls := 0; len(bad) > 0; calls++ {
		require.Less(t, calls, 6)
		good := messages(10, "q")
		results := publish(sink, slices.Concat(good[:5], bad, good[5:]))
		requireAll(t, sinks.Confirmed, "", slices.Concat(results[:5], results[5+len(bad):]))
		require.Subset(t, v.drainIDs("q"), idsOf(good))
		var left []sinks.Message
		for i, r := range results[5 : 5+len(bad)] {
			if r.Outcome != sinks.Refused {
				require.Equal(t, sinks.PushedBack, r.Outcome, r.Err)
				left = append(left, bad[i])
			}
		}
		bad = left
	}
}

func TestCutsThatAreNotTheMessagesFaultCostNothing(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", nil)
	var cuts atomic.Int32
	var only atomic.Value
	sink := newSink(t, rabbitmq.Config{}, v.via(meddle(t, func(f frame) frame {
		if f.is(basicPublish) && bytes.Contains(f, []byte(only.Load().(string))) && cuts.Add(-1) >= 0 {
			return nil
		}
		return f
	})))

	only.Store("")
	cuts.Store(1000)
	requireAll(t, sinks.Unknown, "lost the connection", publish(sink, messages(1, "q")))

	only.Store("\x06outbox")
	cuts.Store(2)
	requireAll(t, sinks.Confirmed, "", pastOutage(t, sink, "q"))
}

// RabbitMQ 4.2.6 and 4.3.0 ask as much of a passive declare as of a real one.
func TestWritePermissionIsEnoughWhereLookingNeedsMore(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("q", nil)
	proxy := meddle(t, func(f frame) frame {
		if f.is(exchangeDeclare) {
			f[len(f)-6] &^= 1 // the passive bit, before an empty table and the end marker
		}
		return f
	})
	var logs strings.Builder
	sink := newSink(t, rabbitmq.Config{Logger: slog.New(slog.NewTextHandler(&logs, nil))},
		strings.Replace(v.user(v.name, "secret", "^outbox$"), broker.Addr(), proxy, 1))
	require.NoError(t, sink.Ready(t.Context()))
	batch := messages(3, "q")
	deliver(t, sink, batch)
	require.Equal(t, idsOf(batch), v.drainIDs("q"))
	require.NotContains(t, logs.String(), "WARN")
	sinktest.Finds(t, sink, []sinks.Route{{Topic: "q"}}, `^ok login`, `^ok exchange: .*may not look`)
}
