package admin

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// maxPlan bounds the messages of one action, at 40 bytes of memory each.
const maxPlan = 1_000_000

// Plan is what an action would change. Apply changes these messages and no others.
type Plan struct {
	Verb outboxdb.Verb `json:"action"`
	// At is when it was made, by the database's clock. As a filter's Until, it
	// keeps messages that were written later out of a second preview.
	At      time.Time `json:"at"`
	Total   int64     `json:"total"`
	Reasons []Group   `json:"reasons"` // the largest first, 100 at most
	// OtherReasons counts what Reasons has no room for.
	OtherReasons outboxdb.Tally `json:"other_reasons"`
	Ages         []AgeGroup     `json:"ages"` // the youngest first
	// Expired counts the matches that are left out because expires_at has passed.
	Expired int64 `json:"expired"`
	// Refused lists the ids that were asked for and are left out.
	Refused []Refusal `json:"refused"`

	filter  outboxdb.Filter
	targets map[string][]outboxdb.Target // by destination, in seq order
	groups  *grouping
}

// Fingerprint is the same for two plans only if they have the same messages, and nobody has acted on one in between.
func (p *Plan) Fingerprint() string {
	hash := sha256.New()
	for _, destination := range slices.Sorted(maps.Keys(p.targets)) {
		for _, t := range p.targets[destination] {
			_, _ = fmt.Fprintln(hash, t.ID, t.Seq, t.Actions, t.Dead)
		}
	}
	return hex.EncodeToString(hash.Sum(nil))
}

// AgeGroup counts messages by the age of their Time.
type AgeGroup struct {
	Age      string `json:"age"`
	Messages int64  `json:"messages"`
}

var (
	ageNames  = []string{"under 1h", "1h to 1d", "1d to 7d", "over 7d"}
	ageLimits = []time.Duration{time.Hour, 24 * time.Hour, 7 * 24 * time.Hour}
)

// Refusal says why an action leaves a message alone.
type Refusal struct {
	ID  string `json:"id"`
	Why string `json:"why"`
}

// scopes gives the statuses that each verb can change, and those that it takes
// when a filter names neither ids nor statuses.
var scopes = map[outboxdb.Verb]struct{ possible, usual []string }{
	outboxdb.Retry:   {[]string{"dead", "retrying"}, []string{"dead", "retrying"}},
	outboxdb.Discard: {outboxdb.Unfinished, []string{"dead"}},
	outboxdb.Replay:  {[]string{"sent"}, []string{"sent"}},
}

// scoped cleans a filter, and gives it the statuses that a verb takes. Without ids
// or statuses, a retry takes dead and retrying messages, and a discard dead ones.
func scoped(verb outboxdb.Verb, f outboxdb.Filter) (outboxdb.Filter, error) {
	f, err := f.Cleaned()
	if err != nil {
		return f, err
	}
	scope, known := scopes[verb]
	if !known {
		return f, outboxdb.Invalid("%.60q is not an action: expected retry, discard or replay", verb)
	}
	for _, status := range f.Statuses {
		if !slices.Contains(scope.possible, status) {
			return f, outboxdb.Invalid("%s does not take %s messages, only %s", verb, status, strings.Join(scope.possible, ", "))
		}
	}
	if len(f.Statuses) == 0 {
		if f.Statuses = scope.usual; len(f.IDs) > 0 {
			f.Statuses = scope.possible
		}
	}
	return f, nil
}

// Elsewhere counts what a verb's filter, which has no ids, would match in the other destinations.
func (a *Admin) Elsewhere(ctx context.Context, verb outboxdb.Verb, f outboxdb.Filter) ([]outboxdb.Match, error) {
	f, err := scoped(verb, f)
	if err != nil {
		return nil, err
	}
	matches, err := a.MatchesElsewhere(ctx, f)
	for i := range matches {
		matches[i].Outbox = a.Outbox
	}
	return matches, err
}

// Preview finds the messages that a verb would change.
func (a *Admin) Preview(ctx context.Context, verb outboxdb.Verb, f outboxdb.Filter) (*Plan, error) {
	f, err := scoped(verb, f)
	if err != nil {
		return nil, err
	}
	p := &Plan{Verb: verb, Refused: []Refusal{}, filter: f, targets: map[string][]outboxdb.Target{}, groups: newGrouping()}
	for _, name := range ageNames {
		p.Ages = append(p.Ages, AgeGroup{Age: name})
	}
	if p.At, err = a.Now(ctx); err != nil {
		return nil, err
	}
	switch {
	case len(f.IDs) > 0:
		err = a.planIDs(ctx, p)
	case verb == outboxdb.Replay:
		err = a.EachFinalPage(ctx, f, func(messages []outboxdb.Message) bool {
			for i := range messages {
				p.add(&messages[i])
			}
			return p.Total <= maxPlan
		})
	default:
		err = a.EachUnfinished(ctx, f, func(m *outboxdb.Message) { p.add(m) })
	}
	if err != nil {
		return nil, err
	}
	if p.Total > maxPlan {
		return nil, outboxdb.Invalid("over %s match: take them in parts, by time and the oldest first", term.Plural(maxPlan, "message"))
	}
	for _, targets := range p.targets {
		slices.SortFunc(targets, func(x, y outboxdb.Target) int { return cmp.Compare(x.Seq, y.Seq) })
	}
	p.Reasons, p.OtherReasons = p.groups.largest()
	p.groups = nil
	return p, nil
}

// add reports false for a message that must not be sent any more.
func (p *Plan) add(m *outboxdb.Message) bool {
	if p.Verb != outboxdb.Discard && !m.ExpiresAt.IsZero() && !m.ExpiresAt.After(p.At) {
		p.Expired++
		return false
	}
	if p.Total++; p.Total <= maxPlan {
		p.targets[m.Destination] = append(p.targets[m.Destination], m.Target())
	}
	age, _ := slices.BinarySearch(ageLimits, p.At.Sub(m.Time))
	p.Ages[age].Messages++
	if p.Verb != outboxdb.Replay && p.Total <= maxPlan {
		p.groups.add(m)
	}
	return true
}

func (a *Admin) planIDs(ctx context.Context, p *Plan) error {
	anyStatus := p.filter
	anyStatus.Statuses = nil
	page, err := a.List(ctx, anyStatus, "", 0)
	if err != nil {
		return err
	}
	taken, why := map[string]string{}, map[string]string{}
	for i := range page.Messages {
		switch m := &page.Messages[i]; {
		case !m.ErasedAt.IsZero():
			why[m.ID] = "it was erased at " + term.Time(m.ErasedAt)
		case !p.filter.Wants(m.Status):
			why[m.ID] = fmt.Sprintf("it is %s, not %s", m.Status, strings.Join(p.filter.Statuses, " or "))
		case taken[m.ID] != "":
			return outboxdb.Invalid("%s is in both the destinations %q and %q: name one", m.ID, m.Destination, taken[m.ID])
		case p.add(m):
			taken[m.ID] = m.Destination
		default:
			why[m.ID] = "it expired at " + term.Time(m.ExpiresAt)
		}
	}
	missing := "no such message was found"
	if anyStatus.NarrowsIDs() {
		missing = "no message with this id matches the filter"
	}
	for _, id := range p.filter.IDs {
		if taken[id] == "" {
			p.Refused = append(p.Refused, Refusal{id, cmp.Or(why[id], missing)})
		}
	}
	return nil
}
