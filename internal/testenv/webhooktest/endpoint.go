// Package webhooktest is an HTTP endpoint on loopback that verifies each
// request with the Standard Webhooks library, and keeps what it accepts.
package webhooktest

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/base64"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// NewSecret returns a secret of the usual form.
func NewSecret() string {
	return "whsec_" + base64.StdEncoding.EncodeToString([]byte(rand.Text()))
}

// Request is one that has arrived, whatever the answer.
type Request struct {
	*http.Request
	ID      string
	Payload []byte
	At      time.Time
}

// VerifiedBy reports whether the library accepts the request under a secret.
func (r Request) VerifiedBy(secret string) bool {
	verifier, err := standardwebhooks.NewWebhook(secret)
	return err == nil && verifier.Verify(r.Payload, r.Header) == nil
}

// Handler may answer a request, and reports whether it has. If not, the endpoint accepts the message.
type Handler func(w http.ResponseWriter, r Request) (answered bool)

// Endpoint answers 401 to what its secret does not verify.
type Endpoint struct {
	URL, Addr string
	Secret    string // its first

	mu            sync.Mutex
	secret        string
	handler       Handler
	requests      []Request
	accepted      []sinks.Message
	running, peak int
}

// New starts an endpoint, with TLS unless that is nil.
func New(t testing.TB, config *tls.Config) *Endpoint {
	e := &Endpoint{Secret: NewSecret()}
	e.secret = e.Secret
	server := httptest.NewUnstartedServer(http.HandlerFunc(e.serve))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	if server.TLS = config; config != nil {
		server.StartTLS()
	} else {
		server.Start()
	}
	t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
	e.URL, e.Addr = server.URL, server.Listener.Addr().String()
	return e
}

func (e *Endpoint) locked(f func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	f()
}

// Handle replaces the handler, which may be nil.
func (e *Endpoint) Handle(h Handler) { e.locked(func() { e.handler = h }) }

// Trust replaces the secret.
func (e *Endpoint) Trust(secret string) { e.locked(func() { e.secret = secret }) }

// Requests returns all so far.
func (e *Endpoint) Requests() (all []Request) {
	e.locked(func() { all = slices.Clone(e.requests) })
	return all
}

// Peak returns the most requests that it has had at once.
func (e *Endpoint) Peak() (n int) {
	e.locked(func() { n = e.peak })
	return n
}

// Drain returns the messages accepted since the last call. Header names are in lower case.
func (e *Endpoint) Drain(context.Context) (accepted []sinks.Message, _ error) {
	e.locked(func() { accepted, e.accepted = e.accepted, nil })
	return accepted, nil
}

func (e *Endpoint) serve(w http.ResponseWriter, raw *http.Request) {
	body, err := io.ReadAll(raw.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	r := Request{Request: raw, ID: raw.Header.Get("webhook-id"), Payload: body, At: time.Now()}
	var secret string
	var handler Handler
	e.locked(func() {
		e.running++
		secret, handler, e.requests, e.peak = e.secret, e.handler, append(e.requests, r), max(e.peak, e.running)
	})
	defer e.locked(func() { e.running-- })
	if !r.VerifiedBy(secret) || raw.Method != http.MethodPost || raw.Header.Get("Idempotency-Key") != r.ID {
		w.WriteHeader(http.StatusUnauthorized)
	} else if handler == nil || !handler(w, r) {
		e.locked(func() { e.accepted = append(e.accepted, r.message()) })
	}
}

func (r Request) message() sinks.Message {
	m := sinks.Message{ID: r.ID, Body: r.Payload}
	for name, values := range r.Header {
		switch name = strings.ToLower(name); name {
		case "webhook-id", "webhook-timestamp", "webhook-signature", "idempotency-key", "user-agent", "content-length":
		case sinks.HeaderTopic:
			m.Topic = values[0]
		case sinks.HeaderKey:
			m.Key, m.HasKey = values[0], true
		case "outbox-type":
			m.Type = values[0]
		case "outbox-encoding":
			m.Body = nil
		case "content-type":
			m.ContentType = values[0]
		default:
			m.Headers = append(m.Headers, sinks.Header{Name: name, Value: strings.Join(values, ", ")})
		}
	}
	return m
}
