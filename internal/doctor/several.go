package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/term"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// At returns the patient with the addresses and schema of a selected outbox.
func (p Patient) At(selection outboxes.Selection, place outboxes.Place) (_ Patient, err error) {
	own, _ := selection.Address.Database() // connecting reports a bad address
	p.place, p.elsewhere = place, place.Shard != "" || place.Database != own
	if place.Shard != "" || p.Listen.URL == "" {
		p.Listen = outboxdb.Address{}
	} else {
		p.Listen = selection.Into(p.Listen, place)
	}
	p.Database, err = selection.AddressOf(place)
	return p, err
}

// ExamineAll is Examine for outboxes of a selection that has several. It gives a finding once, with all
// the outboxes that have it, and makes at most this many connections, which must be two or more.
func ExamineAll(ctx context.Context, patient Patient, selection outboxes.Selection, found []outboxes.Outbox, connections int) []Finding {
	shared := &sharedChecks{listened: map[string][]Finding{}}
	// One connection is kept for the test of LISTEN.
	exams := outboxes.Map(found, connections-1, func(o outboxes.Outbox) *exam {
		p, err := patient.At(selection, o.Place)
		e := newExam(p)
		e.outbox, e.shared, e.check = o.Name(), shared, "database"
		switch {
		case err != nil:
			e.fail("Correct RELAY_SHARDS_FILE.", "%s", oneLine(err))
		case o.Err != nil && !errors.Is(o.Err, outboxes.ErrAbsent):
			e.fail(e.connectFix(o.Err), "%s", oneLine(o.Err))
		default:
			e.connect(ctx, e.examineOutbox)
		}
		return e
	})

	all := newExam(patient)
	all.findings = merge(exams)
	all.compareNamespaces(exams)
	all.check = "messages"
	for _, d := range all.Destinations {
		all.destination = d.Name
		for _, e := range exams {
			all.addRoutes(e.routes[d.Name])
		}
	}
	all.examineBrokers(ctx)
	return all.findings
}

// sharedChecks keeps what is too slow to find out for each outbox.
type sharedChecks struct {
	mu       sync.Mutex
	listened map[string][]Finding // by shard
	inbox    sync.Once
}

func (s *sharedChecks) listen(ctx context.Context, e *exam) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if findings, done := s.listened[e.place.Shard]; done {
		e.findings = append(e.findings, findings...)
		return
	}
	before := len(e.findings)
	e.listen(ctx)
	s.listened[e.place.Shard] = slices.Clone(e.findings[before:])
}

// merge joins equal findings, and those of one check that are fine.
func merge(exams []*exam) (merged []Finding) {
	type kind struct {
		sinks.Finding
		destination, shard string
	}
	places := map[kind]int{}
	for _, e := range exams {
		for _, f := range e.findings {
			k := kind{Finding: f.Finding, destination: f.Destination}
			if f.Severity == sinks.Fine {
				k.Detail = ""
			} else if f.Check == "transactions" {
				k.Detail, k.shard = "", e.place.Shard // the fix names the holder, whose age grows meanwhile
			}
			i, seen := places[k]
			if !seen {
				i, places[k], merged = len(merged), len(merged), append(merged, f)
			} else if f.Severity == sinks.Fine && f.Detail != merged[i].Detail {
				merged[i].Detail = "no problem"
			}
			if f.Check != "inbox" {
				merged[i].Outboxes = append(merged[i].Outboxes, e.outbox)
			}
		}
	}
	return merged
}

func (e *exam) readNamespace(ctx context.Context, x outboxdb.Exam) error {
	namespace, err := x.Namespace(ctx)
	if err == nil {
		e.namespace = &namespace
	}
	return err
}

// compareNamespaces takes all outboxes to share the destinations, since a relay serves each of those from each of them.
func (e *exam) compareNamespaces(exams []*exam) {
	var namespaces []string
	owners := map[string][]string{}
	for _, other := range exams {
		if other.namespace != nil {
			namespaces, owners[*other.namespace] = append(namespaces, *other.namespace), append(owners[*other.namespace], other.outbox)
		}
	}
	if len(namespaces) < 2 {
		return
	}
	e.check = "namespace"
	slices.Sort(namespaces)
	for _, namespace := range slices.Compact(namespaces) {
		if len(owners[namespace]) < 2 {
			continue
		}
		have := fmt.Sprintf("the same id namespace, %q", namespace)
		if namespace == "" {
			have = "no id namespace"
		}
		e.warn("For all but one, select it alone with RELAY_DATABASES and RELAY_SCHEMA, and run `relay migrate --id-namespace NAME`. "+
			"A dedup_key from before then gives a new id.",
			"%d outboxes share a destination and have %s, so an inbox or broker takes their messages with equal dedup_keys for one",
			len(owners[namespace]), have)
		e.findings[len(e.findings)-1].Outboxes = owners[namespace]
	}
	e.fine("%s, all different", term.Plural(len(owners), "id namespace"))
}
