package stdout_test

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
	"github.com/outboxrelay/outbox-relay/sinks/stdout"
)

type output struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *output) receive(context.Context) ([]sinks.Message, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	var messages []sinks.Message
	for text := range bytes.Lines(o.text.Next(o.text.Len())) {
		var line struct {
			ID, Topic, Type string
			Key, Payload    *string
			Exact           []byte `json:"payload_base64"`
			ContentType     string `json:"content_type"`
			Headers         map[string]string
		}
		if err := json.Unmarshal(text, &line); err != nil {
			return nil, err
		}
		m := sinks.Message{ID: line.ID, Topic: line.Topic, Type: line.Type, ContentType: line.ContentType, Body: line.Exact}
		if line.Key != nil {
			m.Key, m.HasKey = *line.Key, true
		}
		if m.Body == nil && line.Payload != nil {
			m.Body = []byte(*line.Payload)
		}
		for name, value := range line.Headers {
			m.Headers = append(m.Headers, sinks.Header{Name: name, Value: value})
		}
		messages = append(messages, m)
	}
	return messages, nil
}

func TestConformance(t *testing.T) {
	sinktest.Run(t, sinktest.Harness{
		Tombstones: true, KeepsHeaderID: true,
		New: func(*testing.T) sinktest.Fixture {
			out := &output{}
			return sinktest.Fixture{Sink: stdout.New(out), Topic: "orders", Receive: out.receive}
		},
	})
}

func TestFormat(t *testing.T) {
	var out bytes.Buffer
	at := time.Date(2026, 1, 2, 4, 4, 5, 0, time.FixedZone("", 3600))
	stdout.New(&out).Publish(t.Context(), []sinks.Message{
		{ID: "a", Topic: "t", CreatedAt: at, Key: "k", HasKey: true, Body: []byte("<1>\x1b\n")},
		{ID: "b", Topic: "t", CreatedAt: at},
		{ID: "c", Topic: "t", CreatedAt: at, Body: []byte{0xff}},
	})
	const rest = `,"created_at":"2026-01-02T03:04:05Z","headers":{}}`
	lines := strings.Split(out.String(), "\n")
	require.Len(t, lines, 4)
	require.Equal(t, `{"id":"a","topic":"t","key":"k","payload":"<1>\u001b\n"`+rest, lines[0])
	require.JSONEq(t, `{"id":"b","topic":"t","key":null,"payload":null`+rest, lines[1])
	require.JSONEq(t, `{"id":"c","topic":"t","key":null,"payload":"\ufffd","payload_base64":"/w=="`+rest, lines[2])
}

// fullDisk takes the first bytes of one write, and all of the later ones.
type fullDisk struct {
	bytes.Buffer
}

func (d *fullDisk) Write(p []byte) (int, error) {
	if d.Len() == 0 {
		n, _ := d.Buffer.Write(p[:5])
		return n, syscall.ENOSPC
	}
	return d.Buffer.Write(p)
}

func TestFailedWriteIsUnknownAndSpoilsNoLaterLine(t *testing.T) {
	disk := &fullDisk{}
	sink, batch := stdout.New(disk), []sinks.Message{{ID: "a"}}

	result := sink.Publish(t.Context(), batch)[0]
	require.Equal(t, sinks.Unknown, result.Outcome)
	require.ErrorIs(t, result.Err, syscall.ENOSPC)

	require.Equal(t, sinks.Confirmed, sink.Publish(t.Context(), batch)[0].Outcome)
	lines := strings.Split(disk.String(), "\n")
	require.Len(t, lines, 3)
	require.True(t, json.Valid([]byte(lines[1])), lines[1])
}

func TestStuckWriteEndsWithTheContext(t *testing.T) {
	r, w := io.Pipe()
	defer func() { _ = r.Close() }()
	sink, batch := stdout.New(w), []sinks.Message{{ID: "a"}}

	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		_, _ = r.Read(make([]byte, 1))
		cancel()
	}()
	require.Equal(t, sinks.Unknown, sink.Publish(ctx, batch)[0].Outcome)

	ctx, cancel = context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, sink.Ready(ctx), context.DeadlineExceeded)

	go func() { _, _ = io.Copy(io.Discard, r) }()
	require.NoError(t, sink.Ready(t.Context()))
	require.Equal(t, sinks.Confirmed, sink.Publish(t.Context(), batch)[0].Outcome)
}
