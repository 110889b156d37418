package webhook

import (
	"context"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv/webhooktest"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestASlowEndpointFitsTheDeadline(t *testing.T) {
	t.Parallel()
	for name, once := range map[string]bool{"at least once": false, "at most once": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, e := pair(t, Config{Concurrency: 4})
			e.Handle(func(http.ResponseWriter, webhooktest.Request) bool { time.Sleep(time.Second); return false })
			batch := messages(slices.Repeat([]string{"a"}, 40)...)
			for i := range batch {
				batch[i].AtMostOnce = once
			}
			// Requests may start for 0.9 s, and then have at least 4.8.
			ctx, cancel := context.WithTimeout(t.Context(), 6*time.Second)
			defer cancel()
			results := s.Publish(ctx, batch)
			require.NoError(t, ctx.Err())
			tried := 4
			if once {
				tried = len(batch) // those without a turn would be lost
			} else {
				assert.Equal(t, 4, e.Peak())
				assert.ErrorIs(t, results[4].Err, errNoTurn)
			}
			assert.Equal(t, strings.TrimSpace(strings.Repeat("confirmed ", tried)+strings.Repeat("pushed_back ", len(batch)-tried)), outcomes(results))
			assert.Len(t, e.Requests(), tried)
		})
	}
}

func TestARequestGetsNearlyAllOfAShortDeadline(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s := open(t, Config{Endpoint: fixed("http://localhost", webhooktest.NewSecret())})
		s.transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
			ours, theirs := net.Pipe()
			go func() { _, _ = io.Copy(io.Discard, theirs) }()
			return ours, nil
		}
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		assert.ErrorContains(t, s.Publish(ctx, messages("a"))[0].Err, "did not answer within 1.9s")
		assert.NoError(t, ctx.Err())
	})
}

func TestAMessageThatGetsNoAnswerStepsAside(t *testing.T) {
	t.Parallel()
	for _, topic := range []string{"hang", "hang up"} {
		t.Run(topic, func(t *testing.T) {
			t.Parallel()
			s, _ := pair(t, Config{})
			m := messages(topic)[0]
			try := func() string {
				if topic == "hang" {
					s.cfg.Timeout = 300 * time.Millisecond
					defer func() { s.cfg.Timeout = time.Minute }()
				}
				results := s.Publish(t.Context(), []sinks.Message{m})
				// On a loaded machine, so short a time can run out before the connection is made.
				for n := 0; n < 20 && strings.HasPrefix(results[0].Err.Error(), "connect to"); n++ {
					results = s.Publish(t.Context(), []sinks.Message{m})
				}
				return outcomes(results)
			}
			require.Equal(t, "confirmed", publish(t, s, messages("a")...))
			assert.Equal(t, "unknown", try(), "it may be an outage")
			assert.Equal(t, "pushed_back", try(), "it steps aside even alone")
			for _, want := range []string{"pushed_back", "pushed_back", "refused"} {
				require.Equal(t, "confirmed", publish(t, s, messages("a")...))
				assert.Equal(t, want, try())
			}
		})
	}
}

func TestAnOverloadedEndpointChargesNobody(t *testing.T) {
	t.Parallel()
	var s Sink
	for range 5 {
		began := time.Now()
		s.history.note("lucky", answer{kind: accepted, began: began})
		s.history.note("a", answer{kind: timedOut})
		s.history.note("b", answer{kind: timedOut})
		assert.Equal(t, sinks.PushedBack, s.judge("a", timedOut, began))
		assert.Equal(t, sinks.PushedBack, s.judge("b", timedOut, began))
	}
}

func TestTheLimitFollowsAnEndpointThatQueues(t *testing.T) {
	t.Parallel()
	g := newGate(16)
	// round lets in all that fit, ends them with the answers in turn, and returns their number.
	round := func(answers ...answer) (n int) {
		for g.running < int(g.limit) {
			require.NoError(t, g.enter(t.Context(), time.Now().Add(time.Hour), false))
			n++
		}
		require.ErrorIs(t, g.enter(t.Context(), time.Now().Add(time.Millisecond), false), errNoTurn)
		began := time.Now()
		for i := range n {
			a := answers[min(i, len(answers)-1)]
			a.began = began
			g.leave(a)
		}
		return n
	}
	quick, slow, late := answer{kind: accepted}, answer{kind: accepted, slow: true}, answer{kind: timedOut}
	assert.Equal(t, []int{16, 16, 7, 3, 1, 1, 2, 4, 8, 16, 16}, []int{
		round(quick, late), // messages that hang are no sign of a queue
		round(slow, late), round(late), round(late), round(late),
		round(quick), round(quick), round(quick), round(quick), round(quick), round(quick),
	})
}

func TestTheSuspectsAreBounded(t *testing.T) {
	t.Parallel()
	var s Sink
	for _, m := range messages(make([]string, maxSuspects+1)...) {
		require.Equal(t, sinks.PushedBack, s.judge(m.ID, failed, time.Now()))
	}
	assert.LessOrEqual(t, len(s.history.suspects), maxSuspects)
}
