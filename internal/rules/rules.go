// Package rules decides, without a database or a broker, which rows may be
// sent when, and what becomes of each.
//
// Order rests on two rules. A row behind a retrying, dead or held row of its
// key is held. And a key's next row is sent only when the one before is done
// with, or through a sink that keeps the order itself. Releasing a held row is
// therefore never unsafe: it passes both rules again.
package rules

import (
	"bytes"
	"encoding/json"
	"errors"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// Row is a pending row, or a retrying one that is due.
type Row struct {
	sinks.Message
	Seq           int64
	Lane          int
	RawHeaders    []byte    // the writer's JSON
	RawProperties []byte    // likewise
	DueAt         time.Time // zero unless it was scheduled
	Expired       bool
	IsRetry       bool
	Attempts      int
	Pushbacks     int
	Replays       int
	Place         uint64 // where the database found it

	// AwaitsRoute says that its route is missing, and that it dies of that after RouteWait.
	AwaitsRoute bool
	RouteWait   time.Duration
}

// Route is where the row goes.
func (r *Row) Route() sinks.Route { return sinks.Route{Topic: r.Topic, Exchange: r.Exchange} }

// samePlace reports whether two rows of a key are sure to meet in one partition.
func samePlace(a, b *Row) bool {
	return a.Topic == b.Topic && (bytes.Equal(a.RawProperties, b.RawProperties) || placeOf(a) == placeOf(b))
}

func placeOf(r *Row) [2]string {
	var properties map[string]json.RawMessage
	_ = json.Unmarshal(r.RawProperties, &properties) // a row with unusable ones is never sent
	return [2]string{string(properties["partition"]), string(properties["key_base64"])}
}

// Key is an ordering key and the lane that it hashes to.
type Key struct {
	Lane int
	Name string
}

// Stuck gives the seq of a key's first row in each status, or 0 for none.
type Stuck struct {
	Retrying, Dead, Held int64
}

// Status is a row's next status. The empty one leaves the row as it was.
type Status string

// The statuses that a claim can give.
const (
	Unchanged Status = ""
	Sent      Status = "sent"
	Retrying  Status = "retrying"
	Held      Status = "held"
	Dead      Status = "dead"
	Expired   Status = "expired"

	Unconfirmed Status = "unconfirmed" // at most once only
)

// Verdict is what a claim decided for one row. The fields after Status are set
// for Retrying, Dead and Unconfirmed.
type Verdict struct {
	Status    Status
	Outcome   sinks.Outcome
	Attempts  int
	Pushbacks int
	Wait      time.Duration
	Err       error

	AwaitsRoute bool // Wait is then all the time that it has left
}

// Release asks for a key's first held rows to become pending.
type Release struct {
	Key  Key
	Rows int
}

// Policy holds the settings that the rules depend on.
type Policy struct {
	MaxAttempts        int
	RetryMin, RetryMax time.Duration
	SkipDead           bool
	AtMostOnce         bool           // a row has one try, whatever comes of it
	Pipeline           bool           // the sink keeps a key's order itself
	Atomic             bool           // and also from one topic to another
	Random             func() float64 // in [0, 1)
	// Crowded is told of each refusal by a missing route, and reports whether
	// there have been too many to retry them one by one.
	Crowded func(sinks.Route) bool
}

// A full queue is nobody's fault and may clear at any time, so its messages
// are tried more often than refused ones.
const maxPushbackWait = 30 * time.Second

// holds reports whether the row with this seq has to wait for an earlier one.
func (p Policy) holds(s Stuck, seq int64) bool {
	earlier := func(first int64) bool { return first != 0 && first < seq }
	return earlier(s.Retrying) || earlier(s.Held) || (earlier(s.Dead) && !p.SkipDead)
}

// Stranded reports whether a key has held rows with nothing left to wait for.
func (p Policy) Stranded(s Stuck) bool {
	return s.Held != 0 && !p.holds(s, s.Held)
}

// judge turns a sink's result into a verdict.
func (p Policy) judge(row *Row, result sinks.Result) Verdict {
	v := Verdict{Outcome: result.Outcome, Attempts: row.Attempts, Pushbacks: row.Pushbacks, Err: result.Err}
	if p.AtMostOnce && result.Outcome != sinks.Confirmed {
		v.Status = Unconfirmed
		v.Attempts++
		return v
	}
	if result.Outcome == sinks.Refused && errors.Is(result.Err, sinks.ErrNoRoute) && (row.AwaitsRoute || p.Crowded(row.Route())) {
		return p.awaitRoute(row, v)
	}
	switch result.Outcome {
	case sinks.Confirmed:
		return Verdict{Status: Sent}
	case sinks.PushedBack:
		v.Pushbacks++
		v.Status = Retrying
		v.Wait = Backoff(v.Pushbacks, p.RetryMin, max(p.RetryMin, min(p.RetryMax, maxPushbackWait)), p.Random())
	case sinks.Refused, sinks.Invalid:
		v.Attempts++
		v.Status = Dead
		if result.Outcome == sinks.Refused && v.Attempts < p.MaxAttempts {
			v.Status = Retrying
			v.Wait = Backoff(v.Attempts, p.RetryMin, p.RetryMax, p.Random())
		}
	default:
		return Verdict{}
	}
	return v
}

// awaitRoute gives a row one long wait in place of all its retries. A probe of
// the route may call on it meanwhile, which costs no attempt.
func (p Policy) awaitRoute(row *Row, v Verdict) Verdict {
	v.Wait = row.RouteWait
	if !row.AwaitsRoute {
		v.Attempts++
		v.Wait = p.waitsAfter(v.Attempts)
	}
	if v.Wait <= 0 {
		v.Status, v.Attempts, v.Wait = Dead, max(v.Attempts, p.MaxAttempts), 0
	} else {
		v.Status, v.AwaitsRoute = Retrying, true
	}
	return v
}

// waitsAfter adds up the waits between this attempt and the last, to a century at most.
func (p Policy) waitsAfter(attempt int) time.Duration {
	const century = 100 * 365 * 24 * time.Hour
	var total float64
	for random := p.Random(); attempt < p.MaxAttempts; attempt++ {
		wait := float64(Backoff(attempt, p.RetryMin, p.RetryMax, random))
		if Backoff(attempt, p.RetryMin, p.RetryMax, 0) == p.RetryMax {
			total += wait * float64(p.MaxAttempts-attempt)
			break
		}
		total += wait
	}
	return time.Duration(min(total, float64(century)))
}

// Backoff is the wait after the nth failure: least, doubling up to most, less
// up to a quarter by chance so that rows that failed together drift apart. It
// is never under least.
func Backoff(n int, least, most time.Duration, random float64) time.Duration {
	wait := least
	for ; n > 1 && wait < most; n-- {
		wait += min(wait, most-wait)
	}
	return max(least, wait-time.Duration(random*float64(wait/4)))
}
