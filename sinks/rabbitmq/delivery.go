package rabbitmq

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// A round is stalled after a quarter of the call's time without an answer,
	// so that the call has time for maxStalls of them.
	maxStalls       = 3
	minPatience     = 2 * time.Second
	defaultPatience = 5 * time.Second

	// maxDeclares lets each scout of a round find the exchange missing, and
	// still ends the attempts of a user who may not declare it.
	maxDeclares = maxScouts
)

// delivery is one Publish call.
//
// RabbitMQ answers a bad message by closing the channel, without naming the
// message and without confirming those before it. So a risky message, such as
// the first for an exchange, is sent as a "scout": on a channel of its own, where
// a failure is surely its own and harms no other. The rest share one channel as a
// "group". When a group fails all the same, the next has one message, and each
// that succeeds is followed by one of twice the size.
type delivery struct {
	sink     *Sink
	link     *link
	results  []sinks.Result
	todo     []flight
	window   int
	patience time.Duration

	stalls, losses, declares int
	strikes                  map[*sinks.Message]int // the connections that each broke alone
}

func newDelivery(ctx context.Context, s *Sink, batch []sinks.Message) *delivery {
	d := &delivery{
		sink: s, window: maxGroup, patience: defaultPatience,
		results: make([]sinks.Result, len(batch)),
		todo:    make([]flight, len(batch)),
	}
	if deadline, ok := ctx.Deadline(); ok {
		d.patience = max(min(minPatience, time.Until(deadline)/3), time.Until(deadline)/(maxStalls+1))
	}
	for i := range batch {
		m := &batch[i]
		d.todo[i] = flight{message: m, result: &d.results[i], route: s.routeOf(m), mandatory: !s.unrouted.match(m.Topic)}
		var err error
		if d.todo[i].properties, err = propertiesOf(m); err != nil {
			d.results[i] = sinks.Result{Outcome: sinks.Invalid, Err: err}
		}
	}
	d.todo = slices.DeleteFunc(d.todo, flight.decided)
	return d
}

func (d *delivery) run(ctx context.Context) []sinks.Result {
	defer d.letGo()
	for len(d.todo) > 0 {
		err := d.step(ctx)
		d.todo = slices.DeleteFunc(d.todo, flight.decided)
		if err != nil {
			d.decide(sinks.Result{Outcome: sinks.Unknown, Err: err}, everything)
			break
		}
	}
	return d.results
}

func (f flight) decided() bool { return f.result.Outcome != sinks.Unknown }

func everything(flight) bool { return true }

// decide gives one result to all undecided messages that match.
func (d *delivery) decide(result sinks.Result, matches func(flight) bool) {
	for _, f := range d.todo {
		if !f.decided() && matches(f) {
			*f.result = result
		}
	}
}

func (d *delivery) letGo() {
	if d.link != nil {
		d.sink.release(d.link)
		d.link = nil
	}
}

// connect takes a link and drops the messages that its frames cannot carry.
func (d *delivery) connect(ctx context.Context, source func(context.Context) (*link, error)) (err error) {
	d.letGo()
	if d.link, err = source(ctx); err != nil {
		return err
	}
	for _, f := range d.todo {
		if err := check(f.message, f.properties, d.link.conn.Config.FrameSize); err != nil && !f.decided() {
			*f.result = sinks.Result{Outcome: sinks.Invalid, Err: err}
		}
	}
	return nil
}

// step sends one round and learns from it. An error ends the call.
func (d *delivery) step(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if d.link == nil || d.link.spent {
		return d.connect(ctx, d.sink.acquire)
	}
	flights, apart := d.pick()
	if len(flights) == 0 {
		return nil
	}
	err := d.link.round(ctx, flights, apart, d.patience)
	if apart {
		for _, f := range flights {
			if f.decided() {
				d.sink.history.passed(f.route, len(f.message.Body))
			}
		}
	}
	switch {
	case errors.Is(err, errStalled):
		return d.stalled(ctx, flights, apart)
	case err != nil:
		return err
	case slices.ContainsFunc(flights, func(f flight) bool { return !f.decided() }):
		return d.failed(ctx, flights, apart)
	}
	d.window = min(2*d.window, maxGroup)
	return nil
}

// pick returns the next round: a group of the messages that are not risky or,
// if there are none, scouts, which go apart on a channel each.
func (d *delivery) pick() (flights []flight, apart bool) {
	h, now := &d.sink.history, time.Now()
	h.mu.Lock()
	defer h.mu.Unlock()

	width := min(d.window, maxScouts, int(d.link.conn.Config.ChannelMax))
	group := make([]flight, 0, min(d.window, len(d.todo)))
	var scouts []flight
	var doubts []route
	for _, f := range d.todo {
		switch doubt, risky, resting := h.risk(f.route, len(f.message.Body), now); {
		case resting:
			*f.result = sinks.Result{Outcome: sinks.PushedBack, Err: errStalled}
		case !risky:
			if group = append(group, f); len(group) == d.window {
				return group, false
			}
		case len(scouts) < width && !slices.Contains(doubts, doubt):
			scouts, doubts = append(scouts, f), append(doubts, doubt)
		}
	}
	if len(group) > 0 {
		return group, false
	}
	return scouts, true
}

// stalled handles a round that went silent. A stuck queue holds up its whole
// channel, and soon the connection, so only a scout shows which route it is.
func (d *delivery) stalled(ctx context.Context, flights []flight, apart bool) error {
	// A new connection tells a stuck queue from a broker that is gone.
	if err := d.connect(ctx, d.sink.dial); err != nil {
		d.sink.retireIdle()
		return err
	}
	var rest time.Duration
	if apart {
		rest = stallRest
	}
	for _, f := range flights {
		if !f.decided() && errors.Is(f.result.Err, errStalled) {
			d.sink.history.suspect(f.route, rest)
		}
	}
	if d.stalls++; d.stalls == maxStalls {
		d.decide(sinks.Result{Outcome: sinks.PushedBack, Err: errStalled}, everything)
	}
	return nil
}
