package nats

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

const (
	// doubtSilence is how long acknowledgements may pause before the sink asks whether any can come.
	doubtSilence = time.Second
	// streamSilence is how much longer a stream that exists may take.
	streamSilence = 4 * time.Second
)

// flight is one message of a call.
type flight struct {
	request
	ack    ack // written by the link, as the request is
	result *sinks.Result
}

// ack is a stream's reply to a message.
type ack struct {
	Stream    string
	Seq       uint64
	Duplicate bool
	Error     *apiError
}

// Publish sends the batch and waits for the streams' acknowledgements.
func (s *Sink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	results := make([]sinks.Result, len(batch))
	flights := make([]*flight, 0, len(batch))
	for i := range batch {
		msg, err := s.msgOf(&batch[i])
		if err != nil {
			results[i] = sinks.Result{Outcome: sinks.Invalid, Err: err}
			continue
		}
		f := &flight{result: &results[i]}
		f.request = request{msg: msg, accepts: f.readAck}
		flights = append(flights, f)
	}
	if err := s.deliver(ctx, flights); err != nil {
		for _, f := range flights {
			if f.result.Outcome == sinks.Unknown {
				f.result.Err = err
			}
		}
	}
	refusal.Judge(results, func(i int) string { return batch[i].Topic })
	return results
}

func (f *flight) readAck(reply []byte) bool {
	var a ack
	if json.Unmarshal(reply, &a) != nil || a.Stream == "" || a.Seq == 0 && !a.Duplicate && (a.Error == nil || a.Error.Code == 0) {
		return false
	}
	f.ack = a
	return true
}

// deliver returns the reason for the results that it leaves Unknown.
func (s *Sink) deliver(ctx context.Context, flights []*flight) error {
	l, err := s.acquire(ctx)
	if err != nil {
		return err
	}
	stop := l.cutWith(ctx)
	if flights, err = s.skipSilent(ctx, l, flights); err == nil {
		err = s.fly(ctx, l, flights)
	}
	switch {
	case stop() && err == nil:
		s.idle.Put(l)
	case errors.Is(ctx.Err(), context.Canceled): // which says nothing of the server
		l.Cut()
	default:
		s.leave(l)
	}
	if err != nil {
		return fmt.Errorf("NATS at %s: %w", l.host, err)
	}
	return nil
}

// fly fails if the link is of no further use, even when every message has its result.
func (s *Sink) fly(ctx context.Context, l *link, flights []*flight) (err error) {
	requests := make([]*request, len(flights))
	for i, f := range flights {
		requests[i] = &f.request
	}
	var streams map[string]answer
	open, err := l.exchange(requests, within(ctx, doubtSilence))
	if err == nil {
		streams, err = s.streamsOf(ctx, l, l.doubtful(requests))
	}
	// A plain subscriber hides from the server that no stream listens.
	open = slices.DeleteFunc(open, func(r *request) bool { return streams[r.msg.Subject].none() })
	if err == nil && len(open) > 0 {
		if open, err = l.await(open, within(ctx, streamSilence)); len(open) > 0 {
			err = l.ping()
		}
	}
	l.forget(requests)

	var trouble error
	for _, f := range flights {
		switch subject, stream := f.msg.Subject, streams[f.msg.Subject]; {
		case f.fate == answered:
			*f.result = f.ack.result()
		case f.fate == forbidden:
			*f.result = refusal.OfRoute(fmt.Errorf("permissions violation: the NATS user may not publish to %q", subject))
		case f.fate == oversize:
			*f.result = sinks.Result{Outcome: sinks.Invalid, Err: fmt.Errorf(
				"its %d bytes and its headers exceed the NATS server's max_payload of %d", len(f.msg.Data), l.conn.MaxPayload())}
		case err == nil:
			if *f.result = f.unacknowledged(stream); f.fate == unanswered {
				s.silent.add(subject, *f.result)
			}
			// The server may be cut off from its cluster, and another do better.
			if errors.Is(stream.err, errDisabled) || errors.Is(stream.err, errUnavailable) {
				trouble = stream.err
			}
		}
	}
	return errors.Join(err, trouble)
}

// doubtful returns the subjects of the requests for which nothing has spoken.
func (l *link) doubtful(requests []*request) (subjects []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range requests {
		if r.fate == unanswered || r.fate == unheard {
			subjects = append(subjects, r.msg.Subject)
		}
	}
	return subjects
}

// none reports whether JetStream says that no stream takes the subject.
func (a answer) none() bool { return a.err == nil && len(a.Streams) == 0 }

// unacknowledged judges by what JetStream says of the subject, since a missing
// stream, a stream with no leader and a stopped JetStream look alike to a publisher.
func (f *flight) unacknowledged(stream answer) sinks.Result {
	subject, mayNotAsk := f.msg.Subject, errors.Is(stream.err, errMayNotAsk)
	switch {
	case stream.none() && f.fate == unheard:
		return refusal.OfRoute(fmt.Errorf("no stream takes the subject %q", subject))
	case stream.none():
		return refusal.OfRoute(fmt.Errorf("no stream takes the subject %q, only a plain subscriber", subject))
	case mayNotAsk && (f.fate == unheard || f.stray):
		return refusal.OfRoute(fmt.Errorf("no stream answers on the subject %q, and to learn why, %w", subject, stream.err))
	case errors.Is(stream.err, errDisabled):
		return sinks.Result{Err: stream.err}
	case stream.err != nil:
		return pushedBack(fmt.Errorf("no stream acknowledges the subject %q, and %w", subject, stream.err))
	default:
		return pushedBack(fmt.Errorf("stream %s does not acknowledge: it has no leader, is offline or overloaded, or has no_ack set", stream.Streams[0]))
	}
}

func (a ack) result() sinks.Result {
	if a.Error == nil && a.Seq > 0 {
		return sinks.Result{Outcome: sinks.Confirmed}
	}
	if a.Error == nil {
		// Some clustered servers note an id before they store its message, which may then fail.
		return pushedBack(fmt.Errorf("stream %s knows the id, but has not stored the message yet", a.Stream))
	}
	err := fmt.Errorf("stream %s: %w", a.Stream, a.Error)
	switch code := a.Error.Code; {
	case code == codeMessageTooLarge, code == codeHeadersTooLarge, code == codeStoreFailed && strings.HasSuffix(a.Error.Description, " large"):
		return sinks.Result{Outcome: sinks.Invalid, Err: err}
	case code == codeSealed:
		return refusal.OfRoute(err)
	case code == codeAccountFull, code == codeDuplicatePending, a.Error.Status >= http.StatusTooManyRequests:
		return pushedBack(err)
	default:
		return refusal.Unlisted(err)
	}
}

func pushedBack(err error) sinks.Result { return sinks.Result{Outcome: sinks.PushedBack, Err: err} }
