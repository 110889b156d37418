package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/outboxrelay/outbox-relay/sinks"
)

var _ sinks.Inspector = (*Sink)(nil)

// Inspect logs in to every host, and looks for the routes' exchanges. AMQP
// shows bindings, write permission and alarms only to a client that publishes.
func (s *Sink) Inspect(ctx context.Context, routes []sinks.Route) []sinks.Finding {
	l, findings := s.inspectHosts(ctx)
	if l == nil {
		return findings
	}
	defer l.close()

	// The topics of each exchange that need a queue.
	topics := map[string][]string{s.routeOf(&sinks.Message{}).exchange: nil}
	for _, r := range routes {
		exchange := s.routeOf(&sinks.Message{Exchange: r.Exchange}).exchange
		if err := errors.Join(checkShort("a topic", r.Topic), checkShort("an exchange name", exchange)); err != nil {
			findings = append(findings, sinks.Finding{Severity: sinks.Failure, Check: "exchange", Detail: err.Error(),
				Fix: "Shorten it in the writer, and discard the rows that have it."})
			continue
		}
		needed := topics[exchange]
		if !s.unrouted.match(r.Topic) && !slices.Contains(needed, r.Topic) {
			needed = append(needed, r.Topic)
		}
		topics[exchange] = needed
	}
	for _, exchange := range slices.Sorted(maps.Keys(topics)) {
		if exchange != "" {
			findings = append(findings, inspectExchange(ctx, l, exchange, topics[exchange]))
			continue
		}
		for _, topic := range topics[exchange] {
			findings = append(findings, inspectQueue(ctx, l, topic))
		}
	}
	return findings
}

// inspectHosts returns a link to the first host that works, if any does.
func (s *Sink) inspectHosts(ctx context.Context) (first *link, findings []sinks.Finding) {
	hosts, _ := s.dialer.refresh()
	// The sink's own dialer would declare its exchange.
	looking := &dialer{cfg: Config{TLS: s.dialer.cfg.TLS}}
	links, errs := make([]*link, len(hosts)), make([]error, len(hosts))
	var wg sync.WaitGroup
	for i, h := range hosts {
		wg.Go(func() { links[i], errs[i] = looking.connect(ctx, s.life, h, len(hosts) > 1) })
	}
	wg.Wait()

	severity := sinks.Failure
	if slices.Contains(errs, nil) {
		severity = sinks.Warning
	}
	for i, h := range hosts {
		if errs[i] != nil {
			findings = append(findings, sinks.Finding{Severity: severity, Check: "login",
				Detail: fmt.Sprintf("cannot log in to RabbitMQ at %s: %v", h.addr, errs[i]), Fix: loginFix(errs[i])})
			continue
		}
		findings = append(findings, sinks.Finding{Severity: sinks.Fine, Check: "login",
			Detail: fmt.Sprintf("RabbitMQ %v at %s, virtual host %q", links[i].conn.Properties["version"], h.addr, h.uri.Vhost)})
		if first == nil {
			first = links[i]
		} else {
			links[i].close()
		}
	}
	return first, findings
}

func loginFix(err error) string {
	switch e, answered := errors.AsType[*amqp.Error](err); {
	case answered && e.Code == amqp.NotAllowed, errors.Is(err, amqp.ErrVhost):
		return "Correct the virtual host in RELAY_RABBITMQ_URL, or let the user in with `rabbitmqctl set_permissions`."
	case answered && e.Code == amqp.AccessRefused:
		return "Correct the user and password in RELAY_RABBITMQ_URL. `rabbitmqctl list_users` shows who exists."
	default:
		return "Start the broker, or correct the host, port and TLS settings of RELAY_RABBITMQ_URL."
	}
}

func inspectExchange(ctx context.Context, l *link, name string, topics []string) sinks.Finding {
	err := l.findExchange(ctx, name)
	f := sinks.Finding{Severity: sinks.Failure, Check: "exchange"}
	switch e := channelError(err); {
	case err == nil:
		f.Severity, f.Detail = sinks.Fine, fmt.Sprintf("exchange %q exists; its bindings show only when a message is sent", name)
	case e != nil && e.Code == amqp.AccessRefused:
		f.Severity, f.Detail = sinks.Fine, fmt.Sprintf("the user may not look for exchange %q, which sending does not need", name)
	case e == nil || e.Code != amqp.NotFound:
		return unanswered(f.Check, name, err)
	case name != ownExchange:
		f.Detail = fmt.Sprintf("exchange %q does not exist", name)
		f.Fix = "Declare it as durable and bind a queue, or correct RELAY_RABBITMQ_EXCHANGE or the rows' exchange column."
	default:
		f.Detail = fmt.Sprintf("exchange %q does not exist yet, so no queue is bound to it", name)
		f.Fix = "Start the relay, which declares it if its user may configure it. Then bind a queue for each topic."
		if len(topics) == 0 {
			f.Severity = sinks.Warning
		}
	}
	return f
}

// inspectQueue is for the default exchange, which routes to the queue that has the topic's name.
func inspectQueue(ctx context.Context, l *link, name string) sinks.Finding {
	err := l.onChannel(ctx, func(c *channel) error {
		_, err := c.QueueDeclarePassive(name, true, false, false, false, nil)
		return err
	})
	switch e := channelError(err); {
	case err == nil, e != nil && e.Code == amqp.ResourceLocked: // exclusive to another connection
		return sinks.Finding{Severity: sinks.Fine, Check: "queue", Detail: fmt.Sprintf("queue %q exists", name)}
	case e != nil && e.Code == amqp.AccessRefused:
		return sinks.Finding{Severity: sinks.Fine, Check: "queue", Detail: fmt.Sprintf("the user may not look for queue %q, which sending does not need", name)}
	case e != nil && e.Code == amqp.NotFound:
		return sinks.Finding{Severity: sinks.Failure, Check: "queue",
			Detail: fmt.Sprintf("the default exchange has no queue for the topic %q", name),
			Fix:    "Declare a durable queue of that name, or correct the writer's topic."}
	default:
		return unanswered("queue", name, err)
	}
}

func unanswered(check, name string, err error) sinks.Finding {
	return sinks.Finding{Severity: sinks.Warning, Check: check,
		Detail: fmt.Sprintf("cannot tell whether %s %q exists: %v", check, name, err),
		Fix:    fmt.Sprintf("Look for it with `rabbitmqctl list_%ss`, and check the user with `rabbitmqctl list_permissions`.", check)}
}
