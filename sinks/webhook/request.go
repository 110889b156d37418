package webhook

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// The status decides. The body is read only to quote it and to keep the connection.
	maxBodyBytes, maxQuotedBytes = 64 << 10, 2 << 10
	bodyPatience                 = 250 * time.Millisecond

	longestPause = 5 * time.Minute
)

// kind is what came of a message, before asking whose fault that is.
type kind int

const (
	unsent      kind = iota // it had no turn
	invalid                 // HTTP cannot carry it
	interrupted             // there was no connection, or the call ended
	timedOut
	hungUp
	accepted
	rejected
	busy
	misdirected // the address or the login is wrong
	failed      // a server error, which may be about the message or about all
)

func kindOf(status int) kind {
	switch status {
	case 408, 429, 502, 503, 504:
		return busy
	case 401, 403, 404, 405, 501, 505:
		return misdirected
	}
	switch status / 100 {
	case 2:
		return accepted
	case 1, 3: // of 1xx, net/http passes on only a switch of protocols
		return misdirected
	case 4:
		return rejected
	default:
		return failed
	}
}

type answer struct {
	kind  kind
	err   error
	began time.Time
	slow  bool          // it took over half of its time
	pause time.Duration // from Retry-After
}

// post makes one request, and never a second once a byte of it has left.
func (s *Sink) post(call context.Context, m *sinks.Message, header map[string][]string, timeout time.Duration) answer {
	t, a := s.target.Load(), answer{began: time.Now()}
	ctx, cancel := context.WithTimeout(call, timeout)
	defer cancel()
	var connected atomic.Bool
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GetConn: func(string) { connected.Store(false) },
		GotConn: func(httptrace.GotConnInfo) { connected.Store(true) },
	})
	response, err := s.transport.RoundTrip(t.request(m, header).WithContext(ctx))
	a.slow = time.Since(a.began) > timeout/2
	switch {
	case err == nil:
		defer response.Body.Close()
		// Closing ends even the read of a switched protocol, which ignores the context.
		defer context.AfterFunc(ctx, func() { _ = response.Body.Close() })()
		defer time.AfterFunc(bodyPatience, cancel).Stop()
		t.read(response, &a)
	case call.Err() != nil:
		a.kind, a.err = interrupted, fmt.Errorf("no answer from the webhook yet: %w", context.Cause(call))
	case !connected.Load():
		a.kind, a.err = interrupted, t.unreachable(err)
	case ctx.Err() != nil:
		a.kind, a.err = timedOut, fmt.Errorf("the webhook did not answer within %s (RELAY_WEBHOOK_TIMEOUT, and under half of RELAY_CLAIM_TIMEOUT)",
			timeout.Round(10*time.Millisecond))
	default:
		a.kind, a.err = hungUp, fmt.Errorf("the webhook hung up, or did not answer in HTTP: %s", t.censor.quote(err.Error()))
	}
	if err != nil {
		s.reachable.Store(false)
		s.transport.CloseIdleConnections() // they may be just as dead
	}
	return a
}

func (t *target) request(m *sinks.Message, header map[string][]string) *http.Request {
	now := strconv.FormatInt(time.Now().Unix(), 10)
	header["webhook-timestamp"], header["webhook-signature"] = []string{now}, []string{t.sign(m.ID, now, m.Body)}
	header["User-Agent"] = []string{"outbox-relay"}
	if t.authorization != "" {
		header["Authorization"] = []string{t.authorization}
	}
	request := &http.Request{Method: http.MethodPost, URL: t.url, Header: header, ContentLength: int64(len(m.Body))}
	if len(m.Body) > 0 {
		// With this, net/http takes another connection if it could write nothing to the first.
		request.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(m.Body)), nil }
		request.Body, _ = request.GetBody()
	}
	return request
}

func (t *target) read(response *http.Response, a *answer) {
	status := response.StatusCode
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxBodyBytes))
	if a.kind = kindOf(status); a.kind == accepted {
		return
	}
	text := strings.TrimSpace(fmt.Sprint("the webhook answered ", status, " ", http.StatusText(status)))
	if a.kind == busy {
		a.pause = retryAfter(response.Header, time.Now())
	}
	if status/100 == 3 {
		text += ", and redirects are not followed" // its body names another secret address
	} else if quoted := t.censor.quote(string(body[:min(len(body), maxQuotedBytes)])); quoted != "" {
		text += ": " + quoted
	}
	a.err = errors.New(text)
}

// retryAfter measures a date against the endpoint's own clock, if it tells that.
func retryAfter(h http.Header, now time.Time) time.Duration {
	value := h.Get("Retry-After")
	if seconds, err := strconv.ParseFloat(value, 64); err == nil && seconds > 0 {
		return time.Duration(min(seconds, longestPause.Seconds()) * float64(time.Second))
	}
	until, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	if theirs, err := http.ParseTime(h.Get("Date")); err == nil {
		now = theirs
	}
	return min(max(0, until.Sub(now)), longestPause)
}
