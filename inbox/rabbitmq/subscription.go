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
	"github.com/outboxrelay/outbox-relay/sinks"
)

const subscribeTimeout, closeTimeout = 15 * time.Second, 5 * time.Second

// subscription is one connection with one consumer on it.
type subscription struct {
	log        *slog.Logger
	socket     net.Conn // closing it ends any call of the client, which takes no context
	conn       *amqp.Connection
	channel    *amqp.Channel
	closed     chan *amqp.Error
	deliveries <-chan amqp.Delivery

	// careful takes one message at a time, for one prefetch's worth. A message that
	// the client cannot read ends the connection, and those that were sent with
	// it would reach the queue's delivery limit when it does.
	careful  bool
	prefetch int
}

func subscribe(ctx context.Context, url string, config Config, careful bool) (*subscription, error) {
	ctx, cancel := context.WithTimeout(ctx, subscribeTimeout)
	defer cancel()
	s := &subscription{log: config.Logger, careful: careful, prefetch: config.Prefetch}
	keep := func() bool { return true }
	settings := amqp.Config{
		Properties:      amqp.NewConnectionProperties(),
		TLSClientConfig: config.TLS.Clone(), // the client writes the host's name into it
		Dial: func(network, addr string) (_ net.Conn, err error) {
			if s.socket, err = new(net.Dialer).DialContext(ctx, network, addr); err == nil {
				keep = context.AfterFunc(ctx, s.cut)
			}
			return s.socket, err
		},
	}
	settings.Properties.SetClientConnectionName("outbox-relay inbox")
	err := s.open(url, settings, config)
	if !keep() {
		err = ctx.Err()
	}
	if err != nil {
		if s.socket != nil {
			err = fmt.Errorf("%s: %w", s.socket.RemoteAddr(), err)
			s.close()
		}
		return nil, err
	}
	s.log.Info("consuming from RabbitMQ", "host", s.socket.RemoteAddr().String())
	return s, nil
}

func (s *subscription) open(url string, settings amqp.Config, config Config) error {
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
	if err := s.channel.Qos(prefetch, 0, false); err != nil {
		return err
	}
	// AMQP does not tell a queue's type, but only a stream refuses this priority, which is the default.
	s.deliveries, err = s.channel.Consume(config.Queue, "", false, false, false, false, amqp.Table{"x-priority": 0})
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
	if err := s.receive(ctx, group, &settled); isUnreadable(err) {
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

func (s *subscription) cut() { _ = s.socket.Close() }
