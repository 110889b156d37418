package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/outboxrelay/outbox-relay/inbox/internal/lanes"
	"github.com/outboxrelay/outbox-relay/internal/feed"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const subscribeTimeout, closeTimeout = 15 * time.Second, 5 * time.Second

// subscription is one connection with one consumer on it.
type subscription struct {
	log        *slog.Logger
	socket     atomic.Pointer[net.Conn] // closing it ends any call of the client, which takes no context
	conn       *amqp.Connection
	channel    *amqp.Channel
	closed     chan *amqp.Error
	deliveries <-chan amqp.Delivery
	receiver   feed.Receiver // nil for any other processor

	// careful takes one message at a time, for one prefetch's worth. A message that
	// the client cannot read ends the connection, and those that were sent with
	// it would reach the queue's delivery limit when it does.
	careful  bool
	prefetch int
}

func (s *subscription) subscribe(ctx context.Context, url string, config Config) error {
	dialing, cancel := context.WithTimeout(ctx, subscribeTimeout)
	defer cancel()
	settings := amqp.Config{
		Properties:      amqp.NewConnectionProperties(),
		TLSClientConfig: config.TLS.Clone(), // the client writes the host's name into it
		Dial: func(network, addr string) (net.Conn, error) {
			socket, err := new(net.Dialer).DialContext(dialing, network, addr)
			if err == nil {
				s.socket.Store(&socket)
				err = dialing.Err() // if that ended just now, there was no socket to cut
			}
			return socket, err
		},
	}
	settings.Properties.SetClientConnectionName("outbox-relay inbox")
	err := s.bounded(dialing, func() error { return s.open(url, settings) })
	if err == nil && s.receiver != nil {
		err = s.consumeAlone(ctx, config.Queue)
	} else if err == nil {
		err = s.bounded(ctx, func() error { return s.consume(config.Queue) })
	}
	socket := s.socket.Load()
	if socket == nil {
		return err
	} else if err != nil {
		s.close()
		return fmt.Errorf("%s: %w", (*socket).RemoteAddr(), err)
	}
	s.note(nil)
	s.log.Info("consuming from RabbitMQ", "host", (*socket).RemoteAddr().String())
	return nil
}

// bounded ends the connection if a call of the client outlasts ctx or the timeout.
func (s *subscription) bounded(ctx context.Context, call func() error) error {
	ctx, cancel := context.WithTimeout(ctx, subscribeTimeout)
	defer cancel()
	keep := context.AfterFunc(ctx, s.cut)
	if err := call(); keep() {
		return err
	}
	return ctx.Err()
}

func (s *subscription) note(state error) {
	if s.receiver != nil {
		s.receiver.NoteSource(state)
	}
}

func (s *subscription) open(url string, settings amqp.Config) error {
	conn, err := amqp.DialConfig(url, settings)
	if err != nil {
		return err
	}
	s.conn = conn
	if s.channel, err = conn.Channel(); err != nil {
		return err
	}
	s.closed = s.channel.NotifyClose(make(chan *amqp.Error, 1))
	prefetch := s.prefetch
	if s.careful {
		prefetch = 1
	}
	return s.channel.Qos(prefetch, 0, false)
}

func (s *subscription) consume(queue string) (err error) {
	// AMQP does not tell a queue's type, but only a stream refuses this priority, which is the default.
	s.deliveries, err = s.channel.Consume(queue, "", false, false, false, false, amqp.Table{"x-priority": 0})
	return err
}

func isStream(err error) bool { return hasReason(err, "invalid arg 'x-priority'") }

func isUnreadable(err error) bool {
	return hasReason(err, amqp.ErrSyntax.Reason) || hasReason(err, amqp.ErrFrameTooLarge.Reason)
}

func hasReason(err error, text string) bool {
	e, ok := errors.AsType[*amqp.Error](err)
	return ok && strings.Contains(e.Reason, text)
}

// serve lasts as long as the subscription, and reports whether it settled anything.
//
// Nothing is ever rejected, because a quorum queue counts each return towards
// dropping the message. For the same reason the calls of Process outlive a lost
// subscription: while the database is down they do not return, and so the next
// subscription waits, however often consumer_timeout would end it.
func (s *subscription) serve(ctx context.Context, pool *lanes.Pool) bool {
	var settled atomic.Bool
	group := pool.NewGroup(ctx)
	err := s.receive(ctx, group, &settled)
	if s.note(err); isUnreadable(err) {
		s.careful = true
		s.log.Error("a message's headers cannot be read, and it holds up the queue; "+
			"remove it in RabbitMQ, or let the queue's delivery limit do so", "error", err)
	} else if err != nil {
		s.log.Warn("lost the RabbitMQ subscription; finishing the messages in hand", "error", err)
	}
	// Before closing, which lets the next single active consumer start.
	group.Drain()
	s.close()
	return settled.Load()
}

func (s *subscription) receive(ctx context.Context, group *lanes.Group, settled *atomic.Bool) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case d, ok := <-s.deliveries:
			if !ok {
				return s.whyLost()
			}
			tag := d.DeliveryTag
			if s.careful && tag > uint64(s.prefetch) {
				s.careful = false
				return nil
			}
			group.Add(lanes.Job{Message: message(&d), Keyed: d.Headers[sinks.HeaderKey] != nil, Done: func() {
				settled.Store(true)
				_ = s.channel.Ack(tag, false) // if this is lost, the message comes again as a duplicate
			}})
		}
	}
}

func (s *subscription) whyLost() error {
	select {
	case err := <-s.closed:
		if err != nil {
			return err
		}
	default:
	}
	return errors.New("the broker cancelled the consumer, as it does when the queue is deleted or its node stops")
}

func (s *subscription) close() {
	defer s.cut()
	defer time.AfterFunc(closeTimeout, s.cut).Stop()
	if s.channel != nil {
		_ = s.channel.Close() // its answer comes after the broker has read every acknowledgement
	}
	if s.conn != nil {
		_ = s.conn.Close()
	}
}

func (s *subscription) cut() {
	if socket := s.socket.Load(); socket != nil {
		_ = (*socket).Close()
	}
}
