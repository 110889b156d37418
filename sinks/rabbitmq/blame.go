package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

// The broker's wording only saves rounds, by extending one answer to similar
// messages. An error in other words still lands on the right message.
var (
	tooLarge      = regexp.MustCompile(`^PRECONDITION_FAILED - message size \d+ is larger than (?:configured )?max size (\d+)`)
	aboutExchange = regexp.MustCompile(`^\w+ - (no|(write )?access to|cannot publish to internal) exchange '`)
	aboutTopic    = regexp.MustCompile(`^\w+ - (write )?access to topic '`)
)

// loginFailing is a refusal for an expired token, or for a directory that is down.
var loginFailing = regexp.MustCompile(`^ACCESS_REFUSED - .* for user '.*', backend \w+ returned an error`)

// failed handles a round in which channels closed.
func (d *delivery) failed(ctx context.Context, flights []flight, apart bool) error {
	for _, f := range flights {
		if f.decided() {
			continue
		}
		cause := f.result.Err
		e := channelError(cause)
		switch {
		case e == nil || d.link.conn.IsClosed():
			return d.lost(ctx, flights, cause)
		case loginFailing.MatchString(e.Reason):
			d.link.spent = true // a new connection logs in again, with a fresh token
			return fmt.Errorf("RabbitMQ cannot check the user's permissions: %w", cause)
		case apart || len(flights) == 1:
			if err := d.blame(ctx, f, e); err != nil {
				return err
			}
		default:
			d.narrow(flights, e)
			forbidRepeats(flights, cause)
			return nil
		}
	}
	return nil
}

// blame decides a message that closed a channel on its own, and with it all
// that would meet the same answer.
func (d *delivery) blame(ctx context.Context, culprit flight, e *amqp.Error) error {
	h, r, reason := &d.sink.history, culprit.route, errors.New(e.Reason)
	switch {
	case d.applySizeLimit(e) && culprit.decided():
	case e.Code == amqp.NotFound && r.exchange == ownExchange && d.declares < maxDeclares:
		d.declares++
		if err := d.link.ensureExchange(ctx); channelError(err) == nil {
			return err
		}
	case aboutExchange.MatchString(e.Reason):
		h.setExchange(r.exchange, false)
		d.decide(refusal.OfRoute(reason), func(f flight) bool { return f.route.exchange == r.exchange })
	case aboutTopic.MatchString(e.Reason):
		h.suspect(r, 0)
		d.decide(refusal.OfRoute(reason), func(f flight) bool { return f.route == r })
	default:
		h.suspect(r, 0)
		*culprit.result = sinks.Result{Outcome: sinks.Refused, Err: reason}
	}
	return nil
}

// narrow makes sure that a failed group is not sent the same way again.
func (d *delivery) narrow(group []flight, e *amqp.Error) {
	d.window = 1
	d.applySizeLimit(e)
	exchange, topic := aboutExchange.MatchString(e.Reason), aboutTopic.MatchString(e.Reason)
	for _, f := range group {
		if exchange {
			d.sink.history.setExchange(f.route.exchange, false)
		} else if topic && strings.Contains(e.Reason, "topic '"+f.route.topic+"'") {
			d.sink.history.suspect(f.route, 0)
		}
	}
}

// applySizeLimit decides every body over the limit, if the error states one.
func (d *delivery) applySizeLimit(e *amqp.Error) bool {
	match := tooLarge.FindStringSubmatch(e.Reason)
	if match == nil {
		return false
	}
	limit, err := strconv.Atoi(match[1])
	if err != nil {
		return false
	}
	d.sink.history.setSafeSize(limit)
	for _, f := range d.todo {
		if size := len(f.message.Body); size > limit && !f.decided() {
			*f.result = sinks.Result{Outcome: sinks.Invalid, Err: fmt.Errorf(
				"the body has %d bytes, and RabbitMQ's max_message_size is %d", size, limit)}
		}
	}
	return true
}

// forbidRepeats gives up on the at-most-once messages of a failed group, since
// some of them may have arrived.
func forbidRepeats(group []flight, cause error) {
	for _, f := range group {
		if f.message.AtMostOnce && !f.decided() {
			*f.result = sinks.Result{Outcome: sinks.PushedBack, Err: fmt.Errorf("a message sent with it failed: %w", cause)}
		}
	}
}
