package main

import (
	"errors"
	"flag"
	"fmt"
	"strings"
	"time"
)

const (
	nameOneOutbox = "one-outbox"
	nameSchemas   = "schemas"
	nameDatabases = "databases"
	nameProcesses = "5-processes"

	handful = 5

	// The targets are for these sizes.
	fullTenants, fullRows, fullWindow = 200, 1_000_000, scrapeInterval
)

// tenantOptions size the scenarios with many outboxes.
type tenantOptions struct {
	run               bool
	count, rows, keys int
	window            time.Duration
	sinks             []brokerKind
}

func (o *tenantOptions) declare(flags *flag.FlagSet) {
	flags.BoolVar(&o.run, "tenants", false, "run the scenarios with many outboxes, and no others")
	flags.IntVar(&o.count, "tenant-count", fullTenants, "how many schemas, or databases")
	flags.IntVar(&o.rows, "tenant-rows", fullRows, "the backlog of all tenants together")
	flags.IntVar(&o.keys, "tenant-keys", 200_000, "the keys of that backlog")
	flags.DurationVar(&o.window, "tenant-window", fullWindow, "how long to watch idle CPU, and latency")
	o.sinks = []brokerKind{onRabbitMQ, onKafka}
	flags.Func("tenant-sink", "rabbitmq or kafka (default: both for the drain, and RabbitMQ for the rest)", func(name string) error {
		o.sinks = []brokerKind{brokerKind(strings.ToLower(strings.TrimSpace(name)))}
		if o.sinks[0] != onRabbitMQ && o.sinks[0] != onKafka {
			return errors.New("expected rabbitmq or kafka")
		}
		return nil
	})
}

func (o tenantOptions) check() error {
	if o.count < 2 || min(o.rows, o.keys) < 10*o.count || o.window < time.Second {
		return errors.New("-tenant-count must be 2 or more, -tenant-rows and -tenant-keys ten times that or more, and -tenant-window 1s or more")
	}
	return nil
}

func tenantScenario(kind brokerKind, measure string) string {
	return string(kind) + "-tenants-" + measure
}

func (o tenantOptions) scenarios() []scenario {
	layouts := func(measure func(layout) contender) []contender {
		return []contender{
			measure(layout{name: nameSchemas, count: o.count}),
			measure(layout{name: nameDatabases, count: o.count, databases: true}),
			measure(layout{name: nameTenfold, count: 10 * o.count}),
		}
	}
	among := fmt.Sprintf("%s schemas, as many databases, or ten times the schemas", comma(o.count))
	sink, backlog := o.sinks[0], messages(o.rows).keyed(o.keys)
	all := []scenario{
		{
			name: tenantScenario(sink, "idle"), broker: sink, headline: silentCPU, once: []string{nameTenfold, nameProcesses},
			about:      fmt.Sprintf("One relay with nothing to send for %s, on %s; and %d databases with a relay each", o.window, among, handful),
			contenders: append(layouts(o.idle), o.idle(layout{name: nameProcesses, count: handful, databases: true, apart: true})),
		},
		{
			name: tenantScenario(sink, "neighbour"), broker: sink, headline: slowdown, once: []string{nameTenfold},
			about:      fmt.Sprintf("One tenant's %d messages a second, alone and then while another drains a backlog, among %s", quietRate, among),
			contenders: layouts(o.neighbour),
		},
		{
			name: tenantScenario(sink, "wake"), broker: sink, headline: p50,
			about:      fmt.Sprintf("From commit to arrival, in those of %s databases that are quiet and have no connection of the relay's", comma(o.count)),
			contenders: []contender{o.wake("writer-stays", true), o.wake("writer-leaves", false)},
		},
	}
	for _, kind := range o.sinks {
		drain := func(l layout) contender { return tenantDrain(l, backlog) }
		all = append(all, scenario{
			name: tenantScenario(kind, "drain"), broker: kind, headline: wholeRate, once: []string{nameTenfold},
			about:      fmt.Sprintf("%s, in one outbox, and dealt among %s", backlog, among),
			contenders: append([]contender{drain(layout{name: nameOneOutbox, count: 1})}, layouts(drain)...),
		})
	}
	return all
}

func (o tenantOptions) targets() (all []target) {
	var small string
	if o.count < fullTenants || o.rows < fullRows || o.window < fullWindow {
		small = "a smaller run"
	}
	add := func(scenario, contender, about string, m metric, b bound, references ...string) {
		all = append(all, target{scenario, contender + ": " + about, m, contender, references, b, small})
	}
	idle := tenantScenario(o.sinks[0], "idle")
	add(idle, nameSchemas, "relay and Postgres, % of a core", silentCPU, under(5))
	add(idle, nameSchemas, "the same, beside commits", busyCPU, under(5))
	add(idle, nameTenfold, "CPU ÷ schemas", silentCPU, atMost(10), nameSchemas)
	add(idle, nameTenfold, "CPU beside commits ÷ schemas", busyCPU, atMost(10), nameSchemas)
	add(idle, nameTenfold, "memory ÷ schemas", memory, atMost(10), nameSchemas)
	add(idle, nameTenfold, "connections", mostConnections, atMost(20))
	for _, name := range []string{nameSchemas, nameDatabases} {
		add(idle, name, "MB", memory, under(200))
		add(idle, name, "connections", mostConnections, atMost(20))
		add(tenantScenario(o.sinks[0], "neighbour"), name, string(slowdown), slowdown, atMost(3))
		for _, kind := range o.sinks {
			drain := tenantScenario(kind, "drain")
			add(drain, name, "rate with start-up ÷ one outbox", wholeRate, atLeast(0.7), nameOneOutbox)
			add(drain, name, "MB", memory, under(200))
			add(drain, name, "connections", mostConnections, atMost(20))
		}
	}
	return all
}
