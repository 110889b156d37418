package rabbitmq

import (
	"context"
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

// nowhere cannot exist, since RabbitMQ lets nobody declare a name that starts with "amq.".
const nowhere = "amq.outbox-relay-probe"

// lost handles a round that ended with its connection, whatever the reason
// given, if any. It is an outage unless a new connection works.
func (d *delivery) lost(ctx context.Context, flights []flight, cause error) error {
	d.link.spent, d.window = true, 1
	code := closeCode(cause)
	cause = fmt.Errorf("lost the connection to RabbitMQ: %w", cause)
	if code == amqp.ConnectionForced {
		return cause
	}
	if err := d.reconnect(ctx); err != nil {
		d.sink.retireIdle()
		return fmt.Errorf("%w; %w", cause, err)
	}
	if f := flights[0]; len(flights) == 1 {
		d.sink.history.suspect(f.route, 0)
		if code == amqp.ResourceError { // as for a stream without its coordinator
			*f.result = sinks.Result{Outcome: sinks.PushedBack, Err: cause}
		} else if err := d.blameLoss(ctx, f, cause); err != nil {
			return fmt.Errorf("%w; %w", cause, err)
		}
	}
	forbidRepeats(flights, cause)
	if d.losses++; d.losses == refusal.MaxLosses {
		d.decide(refusal.Postponed(cause), everything)
	}
	return nil
}

// reconnect takes a new link. The first time, it also makes sure that not every
// publish breaks a connection, with one that can only be refused.
func (d *delivery) reconnect(ctx context.Context) error {
	if err := d.connect(ctx, d.sink.dial); err != nil || d.losses > 0 {
		return err
	}
	var answer sinks.Result
	probe := flight{message: &sinks.Message{}, result: &answer, route: route{exchange: nowhere}}
	if err := d.link.round(ctx, []flight{probe}, true, d.patience); err != nil || !d.link.spent {
		return err
	}
	return fmt.Errorf("any publish breaks a new one: %w", answer.Err)
}

// blameLoss is for a message that was alone on a connection that broke.
func (d *delivery) blameLoss(ctx context.Context, f flight, cause error) error {
	h := &d.sink.history
	if d.strikes == nil {
		d.strikes = map[*sinks.Message]int{}
	}
	if d.strikes[f.message]++; d.strikes[f.message] < refusal.Strikes && !h.isFatal(f.route) {
		return d.blameExchange(ctx, f.route.exchange, cause)
	}
	h.setFatal(f.route)
	*f.result = refusal.OfBreaker(cause)
	return nil
}

// blameExchange refuses all of an exchange's messages if its very name makes the
// broker fail, which saves a connection for each of them.
func (d *delivery) blameExchange(ctx context.Context, name string, cause error) error {
	err := d.link.findExchange(ctx, name)
	switch {
	case err == nil, channelError(err) != nil:
		return nil
	case closeCode(err) != amqp.InternalError:
		return err
	}
	d.link.spent = true
	d.sink.history.setExchange(name, false)
	d.decide(refusal.OfRoute(fmt.Errorf("exchange %q breaks a working connection: %w", name, cause)),
		func(f flight) bool { return f.route.exchange == name })
	return nil
}

// closeCode is the code with which the broker closed something, or 0 if it did not.
func closeCode(err error) int {
	if e, ok := errors.AsType[*amqp.Error](err); ok && e.Server {
		return e.Code
	}
	return 0
}
