package nats

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
)

// request is a message that expects a reply. Its last three fields belong to
// the link until forget.
type request struct {
	msg     *nats.Msg
	accepts func(reply []byte) bool // since any subscriber can reply

	fate  fate
	reply []byte
	stray bool // a reply came that it did not accept
}

type fate int

const (
	unanswered fate = iota
	answered
	unheard   // nothing subscribes to the subject
	forbidden // the user may not publish to it
	oversize  // over max_payload, and not sent
)

// send fails only if the link does.
func (l *link) send(requests []*request) error {
	l.mu.Lock()
	for _, r := range requests {
		l.serial++
		r.msg.Reply = l.inbox + strconv.Itoa(l.serial)
		l.open[r.msg.Reply] = r
	}
	l.mu.Unlock()
	for _, r := range requests {
		if err := l.conn.PublishMsg(r.msg); errors.Is(err, nats.ErrMaxPayload) {
			l.mu.Lock()
			l.settle(r, oversize)
			l.mu.Unlock()
		} else if err != nil {
			return l.fail(err)
		}
	}
	return nil
}

// await returns the requests that are still open once no answer has come for a while.
func (l *link) await(requests []*request, silence time.Duration) (open []*request, err error) {
	timer := time.NewTimer(silence)
	defer timer.Stop()
	for over := false; ; {
		l.mu.Lock()
		for len(requests) > 0 && requests[0].fate != unanswered {
			requests = requests[1:]
		}
		for i := 0; over && i < len(requests); i++ {
			if requests[i].fate == unanswered {
				open = append(open, requests[i])
			}
		}
		l.mu.Unlock()
		if over || len(requests) == 0 {
			return open, nil
		}
		select {
		case <-l.progress:
			timer.Reset(silence)
		case <-timer.C:
			over = true
		case <-l.life.Done():
			return nil, context.Cause(l.life)
		}
	}
}

// exchange sends the requests, and returns those that stay open although the
// server has read them and is alive.
func (l *link) exchange(requests []*request, silence time.Duration) (open []*request, err error) {
	if err := l.send(requests); err != nil {
		return nil, err
	}
	if open, err = l.await(requests, silence/2); len(open) == 0 {
		return nil, err
	}
	if err := l.ping(); err != nil {
		return nil, err
	}
	return l.await(open, silence/2)
}

func (l *link) ping() error {
	// The client's own timeout does not cover a write that is stuck.
	defer time.AfterFunc(pingTimeout, func() { l.cut(fmt.Errorf("no answer for %s", pingTimeout)) }).Stop()
	if err := l.conn.FlushTimeout(2 * pingTimeout); err != nil {
		return l.fail(err)
	}
	return nil
}

// fail ends the link, and returns the first cause of that.
func (l *link) fail(err error) error {
	if last := l.conn.LastError(); last != nil && errors.Is(err, nats.ErrConnectionClosed) {
		err = last
	}
	l.cut(err)
	return context.Cause(l.life)
}

// forget ignores the replies that are still to come.
func (l *link) forget(requests []*request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range requests {
		delete(l.open, r.msg.Reply)
	}
}

// settle needs l.mu.
func (l *link) settle(r *request, f fate) {
	r.fate = f
	delete(l.open, r.msg.Reply)
	select {
	case l.progress <- struct{}{}:
	default:
	}
}

func (l *link) onReply(reply *nats.Msg) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch r := l.open[reply.Subject]; {
	case r == nil:
	case len(reply.Data) == 0 && reply.Header.Get("Status") == "503":
		l.settle(r, unheard)
	case r.accepts(reply.Data):
		r.reply = reply.Data
		l.settle(r, answered)
	default:
		r.stray = true
	}
}

// onError gets one error for each forbidden publish, which names only its subject.
func (l *link) onError(err error) {
	_, quoted, _ := strings.Cut(err.Error(), "Permissions Violation for Publish to ")
	quoted, _ = strconv.QuotedPrefix(quoted)
	subject, notQuoted := strconv.Unquote(quoted)
	if notQuoted != nil {
		if strings.Contains(err.Error(), "Permissions Violation for Subscription") {
			err = fmt.Errorf("%w: %w", errInbox, err)
		}
		l.cut(err)
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.open {
		if r.msg.Subject == subject {
			l.settle(r, forbidden)
			return
		}
	}
}
