package main

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/transactional"
	"github.com/outboxrelay/outbox-relay/sinks"
)

type destinationSettings struct {
	Names config.List `envconfig:"RELAY_DESTINATIONS" form:"names" expect:"names" max:"255" desc:"Several destinations, in place of RELAY_DESTINATION. For the destination audit-log, RELAY_TO_AUDIT_LOG_SINK takes the place of RELAY_SINK, and so for each variable of the relay and its sink but RELAY_LISTEN_DATABASE_URL. What is unset falls back to the plain variable, except RELAY_DELIVERY, and except logins and client certificates where the broker's address is the destination's own."`
}

func (s *destinationSettings) Check() error {
	owners := map[string]string{}
	for _, name := range s.Names.Value {
		for _, section := range destinationSections(config.To(name)) {
			for _, v := range section.Describe() {
				if other, taken := owners[v.Names[0]]; taken {
					return fmt.Errorf("%s has %q and %q, which would both read %s: expected names that differ in a letter from A to Z or a digit",
						s.Names.Name(), other, name, v.Names[0])
				}
				owners[v.Names[0]] = name
			}
		}
	}
	return nil
}

// destinationSections lists the variables that a destination can have of its own.
func destinationSections(scope config.Scope) []config.Section {
	all := []config.Section{{Group: newRunSettings(), Scope: scope}}
	for _, kind := range sinkKinds {
		all = append(all, config.Section{Group: kind.settings(), Scope: scope})
	}
	return all
}

// destination is one destination's settings. Destination.Value is its name.
type destination struct {
	*runSettings
	scope config.Scope
}

// loadDestinations returns at least one, even beside an error. A variable
// that failed has its zero Value.
func loadDestinations() ([]destination, error) {
	var listed destinationSettings
	problems := []error{config.Load(&listed)}
	names, sole := listed.Names.Value, len(listed.Names.Value) == 0
	if sole {
		plain := newRunSettings()
		_ = config.Load(plain) // the load below reports its mistakes
		names = []string{plain.Destination.Value}
	}
	var all []destination
	for _, name := range names {
		d := destination{newRunSettings(), config.To(name)}
		d.scope.Sole = sole
		problems = append(problems, d.scope.Load(d.runSettings))
		d.Destination.Value = name
		if d.atMostOnce() && name == "default" {
			problems = append(problems, fmt.Errorf("%s is at-most-once, which can lose messages: expected a %s of its own, not default",
				d.Delivery.Name(), map[bool]string{true: d.Destination.Name(), false: "destination"}[sole]))
		}
		all = append(all, d)
	}
	return all, distinct(problems...)
}

// destinationDoubts returns what is valid, but unlikely to do what its author meant.
func destinationDoubts(all []destination) (doubts []string) {
	if only := all[0]; only.scope.Sole {
		if strings.Contains(only.Destination.Value, ",") {
			doubts = append(doubts, fmt.Sprintf("RELAY_DESTINATION names the one destination %q; to serve several, set RELAY_DESTINATIONS", only.Destination.Value))
		}
		return doubts
	}
	plain := newRunSettings()
	_ = config.Load(plain) // only what a destination reads has to be valid
	served := false
	for _, d := range all {
		name := d.Destination.Value
		served = served || name == plain.Destination.Value
		if strings.ContainsAny(name, " \t;*[]") {
			doubts = append(doubts, fmt.Sprintf("RELAY_DESTINATIONS names the one destination %q; it takes whole names, with commas between them", name))
		}
		if config.Given(plain.Delivery.Name()) && plain.Delivery.Value != d.Delivery.Value && !config.Given(d.Delivery.Name()) {
			doubts = append(doubts, fmt.Sprintf("RELAY_DELIVERY does not apply beside RELAY_DESTINATIONS, so %q is at-least-once; set %s", name, d.Delivery.Name()))
		}
	}
	if config.Given(plain.Destination.Name()) && !served {
		doubts = append(doubts, fmt.Sprintf("RELAY_DESTINATION is %q, which is not served; add it to RELAY_DESTINATIONS", plain.Destination.Value))
	}
	return doubts
}

// openSinks returns each destination's sink, and a function that closes them, even beside an error.
func openSinks(all []destination, log *slog.Logger) (opened []sinks.Sink, closeAll func(), err error) {
	var printer sinks.Sink
	var problems []error
	for _, d := range all {
		sinkLog := log
		if len(all) > 1 {
			sinkLog = log.With("destination", d.Destination.Value)
		}
		sink, err := d.openSink(sinkLog)
		if d.atMostOnce() && transactional.Of(sink) != nil {
			err = fmt.Errorf("%s is at-most-once: expected at-least-once, or RELAY_KAFKA_TRANSACTIONS=false for the destination %q", d.Delivery.Name(), d.Destination.Value)
		}
		if d.Sink.Value == "stdout" {
			// Only a sink that sees every write knows whether the last line was cut short.
			printer = cmp.Or(printer, sink)
			sink = printer
		}
		opened, problems = append(opened, sink), append(problems, err)
	}
	return opened, func() {
		var closing sync.WaitGroup
		for _, sink := range opened {
			if sink != nil {
				closing.Go(func() { _ = sink.Close() })
			}
		}
		closing.Wait()
	}, distinct(problems...)
}

// distinct joins errors, and gives each line once: a plain variable's mistake is every destination's.
func distinct(problems ...error) error {
	joined := errors.Join(problems...)
	if joined == nil {
		return nil
	}
	var lines []string
	for line := range strings.SplitSeq(joined.Error(), "\n") {
		if !slices.Contains(lines, line) {
			lines = append(lines, line)
		}
	}
	return errors.New(strings.Join(lines, "\n"))
}

// strangers returns the RELAY_ variables that mean nothing, given the destinations.
func strangers() []config.Stranger {
	known := sections()
	all, _ := loadDestinations() // the commands that use them report their mistakes
	for _, d := range all {
		known = append(known, destinationSections(d.scope)...)
	}
	return config.Strangers(known...)
}
