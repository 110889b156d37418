// Package stdout is a sink that prints each message as one line of JSON.
package stdout

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/outboxrelay/outbox-relay/sinks"
)

var errClosed = errors.New("the stdout sink is closed")

// Sink writes lines of JSON. A message is confirmed once the writer has taken
// its whole line.
type Sink struct {
	w      io.Writer
	closed chan struct{}
	once   sync.Once

	// turn is held for the length of a write, which may outlast its caller.
	turn chan struct{}
	torn bool // the output ends in part of a line; guarded by turn
}

var _ sinks.Pipeliner = (*Sink)(nil)

// New returns a sink that writes to w, and never closes it.
func New(w io.Writer) *Sink {
	return &Sink{w: w, closed: make(chan struct{}), turn: make(chan struct{}, 1)}
}

type line struct {
	ID       string  `json:"id"`
	Topic    string  `json:"topic"`
	Exchange string  `json:"exchange,omitempty"`
	Key      *string `json:"key"`
	Payload  *string `json:"payload"`
	// PayloadBase64 is the exact body, when a JSON string cannot hold it.
	PayloadBase64 []byte            `json:"payload_base64,omitempty"`
	Type          string            `json:"type,omitempty"`
	ContentType   string            `json:"content_type,omitempty"`
	CreatedAt     string            `json:"created_at"`
	Headers       map[string]string `json:"headers"`

	Properties map[string]json.RawMessage `json:"properties,omitempty"`
}

func newLine(m *sinks.Message) line {
	l := line{
		ID: m.ID, Topic: m.Topic, Exchange: m.Exchange, Type: m.Type, ContentType: m.ContentType,
		CreatedAt: m.CreatedAt.UTC().Format(time.RFC3339Nano),
		Headers:   make(map[string]string, len(m.Headers)), Properties: m.Properties,
	}
	if m.HasKey {
		l.Key = &m.Key
	}
	if m.Body != nil {
		l.Payload = new(string(m.Body))
	}
	if !utf8.Valid(m.Body) {
		l.PayloadBase64 = m.Body
	}
	for _, h := range m.Headers {
		l.Headers[h.Name] = h.Value
	}
	return l
}

// Ready waits for the write under way, so that a stuck reader shows as a sink
// that is not ready.
func (s *Sink) Ready(ctx context.Context) error {
	if err := s.takeTurn(ctx); err != nil {
		return err
	}
	<-s.turn
	return nil
}

// Publish writes the batch in order, with a single Write.
func (s *Sink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	result := sinks.Result{Outcome: sinks.Confirmed}
	if err := s.print(ctx, batch); err != nil {
		result = sinks.Result{Outcome: sinks.Unknown, Err: err}
	}
	return slices.Repeat([]sinks.Result{result}, len(batch))
}

func (s *Sink) print(ctx context.Context, batch []sinks.Message) error {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	for i := range batch {
		if err := encoder.Encode(newLine(&batch[i])); err != nil {
			return err
		}
	}
	if err := s.takeTurn(ctx); err != nil {
		return err
	}

	// A Write cannot be interrupted, so it is left behind if ctx ends first.
	written := make(chan error, 1)
	go func() {
		defer func() { <-s.turn }()
		written <- s.write(text.Bytes())
	}()
	select {
	case err := <-written:
		if err != nil {
			return fmt.Errorf("write the output: %w", err)
		}
		return nil
	case <-ctx.Done():
		return fmt.Errorf("write the output: %w", ctx.Err())
	case <-s.closed:
		return errClosed
	}
}

func (s *Sink) write(text []byte) error {
	if s.torn {
		text = append([]byte{'\n'}, text...)
	}
	n, err := s.w.Write(text)
	if n > 0 {
		s.torn = text[n-1] != '\n'
	}
	if err == nil && n < len(text) {
		return io.ErrShortWrite
	}
	return err
}

func (s *Sink) takeTurn(ctx context.Context) error {
	select {
	case <-s.closed:
		return errClosed
	case <-ctx.Done():
		return ctx.Err()
	default:
	}
	select {
	case s.turn <- struct{}{}:
		return nil
	case <-s.closed:
		return errClosed
	case <-ctx.Done():
		return fmt.Errorf("an earlier write to the output has not finished: %w", ctx.Err())
	}
}

// PipelinesKeys is true: lines are written in the order given.
func (s *Sink) PipelinesKeys() bool { return true }

// Close makes every call fail, those under way included.
func (s *Sink) Close() error {
	s.once.Do(func() { close(s.closed) })
	return nil
}
