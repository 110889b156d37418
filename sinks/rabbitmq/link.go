package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// link is one connection and its channels. It has one user at a time.
type link struct {
	socket   *socket
	conn     *amqp.Connection
	channels [maxScouts]*channel // opened on first use
	headers  amqp.Table
	alarm    atomic.Pointer[string] // the broker's reason, while it blocks this connection

	// spent means that answers are outstanding, so that the link must not
	// publish again: a late return could be taken for another copy's.
	spent bool
}

// channel is in confirm mode.
type channel struct {
	*amqp.Channel
	// returns has room for a whole round. The client would drop a return that
	// does not fit, and the message would look delivered.
	returns chan amqp.Return
	closes  chan *amqp.Error
	cause   error
}

func (l *link) watch(events <-chan amqp.Blocking) {
	for event := range events {
		if event.Active {
			l.alarm.Store(&event.Reason)
		} else {
			l.alarm.Store(nil)
		}
	}
}

func (l *link) blocked() error {
	if reason := l.alarm.Load(); reason != nil {
		return fmt.Errorf("%w: %s", sinks.ErrBlocked, *reason)
	}
	return nil
}

func (l *link) cut() { l.socket.end() }

func (l *link) close() {
	defer l.cut()
	if !l.spent && l.blocked() == nil {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = l.request(ctx, l.conn.Close) // nothing is in flight, so a failed goodbye loses nothing
	}
}

// request runs client calls that wait for the broker. They take no context,
// and cutting the socket is the only way to end them.
func (l *link) request(ctx context.Context, calls func() error) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, l.cut)
	err := calls()
	if !stop() {
		l.spent = true
		return fmt.Errorf("no answer from RabbitMQ: %w", ctx.Err())
	}
	return err
}

// channel returns the nth channel, open. The first carries groups, and the
// others one message at a time.
func (l *link) channel(ctx context.Context, n int) (*channel, error) {
	if c := l.channels[n]; c != nil && !c.IsClosed() {
		return c, nil
	}
	room := 1
	if n == 0 {
		room = maxGroup
	}
	err := l.request(ctx, func() error {
		ch, err := l.conn.Channel()
		if err != nil {
			return err
		}
		l.channels[n] = &channel{
			Channel: ch,
			returns: ch.NotifyReturn(make(chan amqp.Return, room)),
			closes:  ch.NotifyClose(make(chan *amqp.Error, 1)),
		}
		return ch.Confirm(false)
	})
	if err != nil {
		l.spent = true
		return nil, fmt.Errorf("open a channel: %w", err)
	}
	return l.channels[n], nil
}

// onChannel makes one request on the first channel. A refusal closes the channel.
func (l *link) onChannel(ctx context.Context, request func(*channel) error) error {
	c, err := l.channel(ctx, 0)
	if err != nil {
		return err
	}
	return l.request(ctx, func() error { return request(c) })
}

// findExchange fails with amqp.NotFound if the exchange does not exist.
func (l *link) findExchange(ctx context.Context, name string) error {
	return l.onChannel(ctx, func(c *channel) error {
		return c.ExchangeDeclarePassive(name, amqp.ExchangeTopic, true, false, false, false, nil)
	})
}

// ensureExchange declares the sink's own exchange, as durable, if it is missing.
// It looks first, because declaring needs a permission that publishing does not.
// Some versions ask for that permission even to look, and then only a publish can tell.
func (l *link) ensureExchange(ctx context.Context) error {
	switch err := l.findExchange(ctx, ownExchange); closeCode(err) {
	case amqp.NotFound:
	case amqp.AccessRefused:
		return nil
	default:
		return err
	}
	return l.onChannel(ctx, func(c *channel) error {
		return c.ExchangeDeclare(ownExchange, amqp.ExchangeTopic, true, false, false, false, nil)
	})
}

// failure says why a closed channel closed.
func (c *channel) failure() error {
	if c.cause == nil {
		c.cause = amqp.ErrClosed
		if e := <-c.closes; e != nil {
			c.cause = e
		}
	}
	return c.cause
}

// channelError returns err if the broker closed just one channel with it.
func channelError(err error) *amqp.Error {
	if e, ok := errors.AsType[*amqp.Error](err); ok && e.Server && e.Recover {
		return e
	}
	return nil
}
