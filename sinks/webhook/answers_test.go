package webhook

import (
	"fmt"
	"html"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/webhooktest"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestEachStatusAloneAndBesideASuccess(t *testing.T) {
	t.Parallel()
	for statuses, want := range map[string][2]string{
		"200 201 202 204 299":                         {"confirmed", "confirmed"},
		"408 429 502 503 504":                         {"pushed_back", "pushed_back"},
		"101 301 302 303 304 307 308 401 403 404 405": {"unknown", "pushed_back"},
		"501 505": {"unknown", "pushed_back"},
		"400 402 406 409 410 413 415 422 431 499": {"refused", "refused"},
		"500 507 520 999":                         {"pushed_back", "refused"},
	} {
		for status := range strings.FieldsSeq(statuses) {
			s, e := pair(t, Config{})
			results := s.Publish(t.Context(), messages(status))
			assert.Equal(t, want[0], outcomes(results), status)
			if want[0] != "confirmed" {
				assert.ErrorContains(t, results[0].Err, "answered "+status)
			}
			assert.Equal(t, want[1]+" confirmed", publish(t, s, messages(status, "a")...), status)
			assert.Len(t, e.Requests(), 3, "%s was followed or repeated", status)
		}
	}
}

func TestA500IsChargedOnlyWhileOthersSucceed(t *testing.T) {
	t.Parallel()
	s, _ := pair(t, Config{})
	poison := messages("500")
	require.Equal(t, "confirmed", publish(t, s, messages("a")...))
	for range 3 {
		require.Equal(t, "pushed_back", publish(t, s, poison...), "an earlier success proves nothing")
	}
	require.Equal(t, "confirmed", publish(t, s, messages("a")...))
	for range 3 {
		require.Equal(t, "refused", publish(t, s, poison...), "it alone fails")
	}
	require.Equal(t, "pushed_back", publish(t, s, messages("500")...))
	require.Equal(t, "pushed_back", publish(t, s, poison...), "now all fail")

	// An outage that begins within a batch costs one attempt.
	batch := messages("a", "500", "500")
	require.Equal(t, "confirmed refused refused", publish(t, s, batch...))
	for _, m := range slices.Repeat(batch[1:], 2) {
		require.Equal(t, "pushed_back", publish(t, s, m))
	}
}

func TestAnOutageOf500sStopsChargingALoneMessage(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var s Sink
		try := func() sinks.Outcome {
			began := time.Now()
			s.history.note("lone", answer{kind: failed})
			defer time.Sleep(trustSuccess * 2 / 3)
			return s.judge("lone", failed, began)
		}
		for range 2 {
			s.history.note("other", answer{kind: accepted, began: time.Now()})
			assert.Equal(t, []sinks.Outcome{sinks.Refused, sinks.Refused, sinks.PushedBack, sinks.PushedBack}, []sinks.Outcome{try(), try(), try(), try()})
		}
	})
}

func TestAFailingEndpointGetsARest(t *testing.T) {
	t.Parallel()
	s, e := pair(t, Config{Concurrency: 4})
	results := s.Publish(t.Context(), messages(slices.Repeat([]string{"500"}, 300)...))
	assert.Equal(t, strings.Repeat(" pushed_back", 300)[1:], outcomes(results))
	assert.ErrorIs(t, results[failuresBeforeRest+4].Err, sinks.ErrBlocked)
	assert.Less(t, len(e.Requests()), 300)
}

func TestRetryAfterPausesEveryMessage(t *testing.T) {
	t.Parallel()
	s, e := pair(t, Config{})
	require.Equal(t, "pushed_back", publish(t, s, messages("429 60")...))
	err := s.Ready(t.Context())
	require.ErrorIs(t, err, sinks.ErrBlocked)
	assert.EqualError(t, err, "pausing for 1m0s, as Retry-After asks: the webhook answered 429 Too Many Requests")
	assert.Equal(t, "pushed_back", publish(t, s, messages("a")...))
	assert.Len(t, e.Requests(), 1)

	// This message has no later try, so it waits.
	s, e = pair(t, Config{})
	batch := messages("503 1", "a")
	batch[1].AtMostOnce = true
	assert.Equal(t, "pushed_back confirmed", publish(t, s, batch[0])+" "+publish(t, s, batch[1]))
	assert.GreaterOrEqual(t, e.Requests()[1].At.Sub(e.Requests()[0].At), time.Second)
	assert.NoError(t, s.Ready(t.Context()))
}

func TestTheFormsOfRetryAfter(t *testing.T) {
	t.Parallel()
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	date := func(in time.Duration) string { return now.Add(in).Format(http.TimeFormat) }
	for value, want := range map[string]time.Duration{
		"7": 7 * time.Second, "0.5": time.Second / 2, "99999999999999999999": longestPause, "Inf": longestPause,
		"": 0, "0": 0, "-3": 0, "soon": 0, "NaN": 0,
		date(time.Minute): time.Minute, date(-time.Minute): 0, date(1000 * time.Hour): longestPause,
		now.Add(time.Minute).Format(time.ANSIC): time.Minute,
	} {
		assert.Equal(t, want, retryAfter(http.Header{"Retry-After": {value}}, now), value)
	}
	skewed := http.Header{"Retry-After": {date(-time.Hour + time.Second)}, "Date": {date(-time.Hour)}}
	assert.Equal(t, time.Second, retryAfter(skewed, now))
}

func TestNoRequestIsRepeatedUnseen(t *testing.T) {
	t.Parallel()
	for _, body := range [][]byte{nil, []byte("x")} {
		for _, once := range []bool{false, true} {
			s, e := pair(t, Config{})
			// net/http repeats only on a connection that it has used before.
			require.Equal(t, "confirmed", publish(t, s, messages("a")...))
			m := messages("hang up")[0]
			m.Body, m.AtMostOnce, m.Headers = body, once, []sinks.Header{{Name: "X-Idempotency-Key", Value: "k"}}
			assert.Equal(t, "unknown", publish(t, s, m))
			assert.Len(t, e.Requests(), 2)
		}
	}
}

func TestAnEndpointThatIsDownCostsNothing(t *testing.T) {
	t.Parallel()
	certs, err := testenv.NewCerts(t.TempDir())
	require.NoError(t, err)
	e := webhooktest.New(t, certs.ServerTLS())
	link := testenv.NewProxy(t, e.Addr)
	s := open(t, Config{Endpoint: fixed("https://user:hunter2@"+link.Addr()+"/hunter2?hunter2", e.Secret), TLS: certs.ClientTLS()})
	require.NoError(t, s.Ready(t.Context()))
	link.Refuse(true)
	batch := messages("a")
	for range 4 {
		results := s.Publish(t.Context(), batch)
		require.Equal(t, "unknown", outcomes(results))
		for _, err := range []error{results[0].Err, s.Ready(t.Context())} {
			require.ErrorContains(t, err, "connect to the webhook at "+link.Addr())
			require.NotContains(t, err.Error(), "hunter2")
		}
	}
	link.Refuse(false)
	assert.NoError(t, s.Ready(t.Context()))
}

func TestTheStatusDecidesWhateverTheBodyDoes(t *testing.T) {
	t.Parallel()
	for name, rest := range map[string]func(http.ResponseWriter, webhooktest.Request){
		"huge": func(w http.ResponseWriter, _ webhooktest.Request) {
			for range 1000 {
				if _, err := io.WriteString(w, strings.Repeat("many words ", 10_000)); err != nil {
					return
				}
			}
		},
		"endless": func(_ http.ResponseWriter, r webhooktest.Request) { <-r.Context().Done() },
		"cut":     func(http.ResponseWriter, webhooktest.Request) { panic(http.ErrAbortHandler) },
	} {
		s, e := pair(t, Config{Timeout: time.Hour})
		e.Handle(func(w http.ResponseWriter, r webhooktest.Request) bool {
			obey(w, r)
			_ = http.NewResponseController(w).Flush()
			rest(w, r)
			return true
		})
		results := s.Publish(t.Context(), messages("200", "400"))
		require.Equal(t, "confirmed refused", outcomes(results), name)
		assert.Less(t, len(results[1].Err.Error()), 300, name)
	}
}

func TestAnAnswerIsQuotedCleanAndWithoutSecrets(t *testing.T) {
	t.Parallel()
	e := webhooktest.New(t, nil)
	s := open(t, Config{Endpoint: fixed("http://alice:p%40s@"+e.Addr+"/services/T0K3N/Xy%2Fhunter2?sig=opensesame&v=1", e.Secret)})
	quoted := func(text func(r webhooktest.Request) string) string {
		e.Handle(func(w http.ResponseWriter, r webhooktest.Request) bool {
			http.Error(w, text(r), http.StatusBadRequest)
			return true
		})
		return strings.TrimPrefix(s.Publish(t.Context(), messages("a"))[0].Err.Error(), "the webhook answered 400 Bad Request: ")
	}
	assert.Equal(t, "total is missing [2J \uFFFD né", quoted(func(webhooktest.Request) string { return "total\r\n  is\x00missing\x1b[2J\u202e\xff né" }))
	const secrets = `(?i)alice|p@s|T0K3N|hunt|opens|YWxpY2`
	for _, escape := range []func(string) string{strings.Clone, strings.ToUpper, url.QueryEscape, html.EscapeString, func(s string) string { return s[:35] }} {
		got := quoted(func(r webhooktest.Request) string {
			return fmt.Sprint("Cannot POST ", escape(r.RequestURI), " as alice:p@s ", r.Header.Get("Authorization"), " ", e.Secret)
		})
		assert.Contains(t, got, "Cannot POST")
		assert.NotRegexp(t, secrets, got)
		assert.NotContains(t, got, e.Secret[6:16])
	}

	e.Handle(func(w http.ResponseWriter, r webhooktest.Request) bool {
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			_, _ = fmt.Fprintf(conn, "%s\r\n\r\n", r.RequestURI)
			_ = conn.Close()
		}
		return true
	})
	err := s.Publish(t.Context(), messages("a"))[0].Err
	require.ErrorContains(t, err, "malformed HTTP")
	assert.NotRegexp(t, secrets, err.Error())
}
