package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

const (
	maxGroup  = 1024 // messages in flight on one channel
	maxScouts = 16   // channels on one connection

	tick = 250 * time.Millisecond
	// blockedGrace lets a short alarm pass without duplicates.
	blockedGrace = time.Second
)

var (
	errStalled = errors.New("RabbitMQ is up but does not confirm: a queue is overloaded or has lost its majority")
	errNacked  = errors.New("RabbitMQ rejected the message: a queue is full or unavailable")
)

// flight is one attempt to publish one message.
type flight struct {
	properties *properties // nil for none
	message    *sinks.Message
	result     *sinks.Result // Unknown, with the cause, when the broker did not answer
	route      route
	mandatory  bool

	channel *channel
	confirm *amqp.DeferredConfirmation
}

// round publishes the flights, together on one channel or apart on one each,
// and fills in their results. It returns an error when it stopped waiting.
func (l *link) round(ctx context.Context, flights []flight, apart bool, patience time.Duration) error {
	for i := range flights {
		n := 0
		if apart {
			n = i
		}
		var err error
		if flights[i].channel, err = l.channel(ctx, n); err != nil {
			return err
		}
	}

	// Nothing leaves until all is encoded. Besides saving system calls, this
	// keeps a channel error from racing with a publish, which the client would
	// send on the closed channel at the price of the whole connection.
	l.socket.hold(true)
	for i := range flights {
		f := &flights[i]
		var err error
		f.confirm, err = f.channel.PublishWithDeferredConfirm(
			f.route.exchange, f.route.topic, f.mandatory, false, publishing(f.message, f.properties, l.headers))
		if err != nil {
			l.spent = true
			return fmt.Errorf("publish: %w", err)
		}
	}
	l.socket.hold(false)

	err := l.await(ctx, flights, patience)
	l.spent = err != nil || l.conn.IsClosed()
	readConfirms(flights, err)
	readReturns(flights) // after the confirms: a return arrives before its ack, so none is missed
	return err
}

// await waits until every flight is answered or its channel is closed, for as
// long as anything moves.
func (l *link) await(ctx context.Context, flights []flight, patience time.Duration) error {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	var progress int64
	var quiet time.Duration // counted in ticks, so that a pause of this process is not held against the broker
	for next := 0; next < len(flights); {
		select {
		case <-flights[next].confirm.Done():
			for next < len(flights) && flights[next].answered() {
				next++
			}
		case <-ctx.Done():
			if err := l.blocked(); err != nil {
				return err
			}
			return fmt.Errorf("no confirm from RabbitMQ: %w", ctx.Err())
		case <-ticker.C:
			now := l.socket.fullChunks.Load()
			for i := range flights {
				if flights[i].answered() {
					now++
				}
			}
			if quiet += tick; now != progress {
				progress, quiet = now, 0
			}
			if err := l.blocked(); err != nil && quiet >= blockedGrace {
				return err
			}
			if quiet >= patience {
				return errStalled
			}
		}
	}
	return nil
}

func (f *flight) answered() bool {
	select {
	case <-f.confirm.Done():
		return true
	default:
		return false
	}
}

func readConfirms(flights []flight, gaveUp error) {
	for i := range flights {
		switch f := &flights[i]; {
		case !f.answered():
			*f.result = sinks.Result{Outcome: sinks.Unknown, Err: gaveUp}
		case f.confirm.Acked():
			*f.result = sinks.Result{Outcome: sinks.Confirmed}
		case f.channel.IsClosed(): // the client reports a closed channel as nacks
			*f.result = sinks.Result{Outcome: sinks.Unknown, Err: f.channel.failure()}
		default:
			*f.result = sinks.Result{Outcome: sinks.PushedBack, Err: errNacked}
		}
	}
}

// readReturns matches by id, since a return carries no delivery tag.
func readReturns(flights []flight) {
	var returned map[string]string
	for i := range flights {
		for returns := flights[i].channel.returns; len(returns) > 0; {
			if returned == nil {
				returned = map[string]string{}
			}
			r := <-returns
			returned[r.MessageId] = r.ReplyText
		}
	}
	if returned == nil {
		return
	}
	routed := map[route]bool{}
	for _, f := range flights {
		if _, back := returned[f.message.ID]; !back && f.result.Outcome == sinks.Confirmed {
			routed[f.route] = true
		}
	}
	for _, f := range flights {
		reason, back := returned[f.message.ID]
		if !back {
			continue
		}
		err := fmt.Errorf("%s: no queue takes routing key %q from exchange %q", reason, f.route.topic, f.route.exchange)
		// An exchange that routes by headers may take the route's next message. AMQP does not
		// tell an exchange's type, so it is known only by its name or by having done so.
		if routed[f.route] || f.route.exchange == "amq.headers" || f.route.exchange == "amq.match" {
			*f.result = sinks.Result{Outcome: sinks.Refused, Err: err}
		} else {
			*f.result = refusal.OfRoute(err)
		}
	}
}
