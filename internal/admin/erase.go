package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pasted"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// Erasure is what erasing would change and, once applied, what it did. It shows no key.
type Erasure struct {
	Verb  outboxdb.Verb `json:"action"`
	At    time.Time     `json:"at"`
	Total int64         `json:"total"`
	// Messages are in seq order. Erase brings them up to date, since a relay may have sent some meanwhile.
	Messages []outboxdb.Erasable `json:"messages"`
	// Records counts the earlier actions whose reason or selection has to go.
	Records int `json:"records"`
	// AlreadyErased counts the ids that an earlier command has dealt with.
	AlreadyErased int       `json:"already_erased"`
	Refused       []Refusal `json:"refused"`
	// Skipped counts the messages that were removed or erased since the preview.
	Result

	notes    []outboxdb.Note
	scrubber *scrubber
}

// PreviewErasure finds the messages with a filter's key or else its ids, in every destination and status.
func (a *Admin) PreviewErasure(ctx context.Context, f outboxdb.Filter) (*Erasure, error) {
	e, err := a.planErasure(ctx, f)
	if err == nil && f.Key != nil && e.Total == 0 {
		err = refuseNearMiss(*f.Key, func(key string) (bool, error) {
			found, err := a.Erasables(ctx, outboxdb.Filter{Key: &key}, 1)
			return len(found) > 0, err
		})
	}
	return e, err
}

func (a *Admin) planErasure(ctx context.Context, f outboxdb.Filter) (*Erasure, error) {
	f, err := f.Cleaned()
	if err != nil {
		return nil, err
	}
	e := &Erasure{Verb: outboxdb.Erase, Messages: []outboxdb.Erasable{}, Refused: []Refusal{}}
	if e.At, err = a.Now(ctx); err != nil {
		return nil, err
	}
	found, err := a.Erasables(ctx, f, maxPlan+1)
	if err != nil {
		return nil, err
	} else if len(found) > maxPlan {
		return nil, outboxdb.Invalid("over %s match, which is more than one erasure takes", term.Plural(maxPlan, "message"))
	}
	keys, ids, actions := map[string]bool{}, map[string]bool{}, map[int64]int64{}
	if f.Key != nil {
		keys[*f.Key] = true
	}
	for _, m := range found {
		if ids[m.ID.String()] = true; m.Key != nil {
			keys[*m.Key] = true
		}
		if m.Erased {
			e.AlreadyErased++
			continue
		}
		e.Messages = append(e.Messages, m)
		for _, action := range m.Actions {
			actions[action]++
		}
	}
	for _, id := range f.IDs {
		if !ids[id] {
			e.Refused = append(e.Refused, Refusal{ID: id, Why: "no such message was found"})
		}
	}
	slices.SortFunc(e.Messages, func(x, y outboxdb.Erasable) int { return cmp.Compare(x.Seq, y.Seq) })
	e.scrubber = newScrubber(keys)
	err = a.EachNote(ctx, func(n outboxdb.Note) {
		if e.scrubber.note(&n, actions[n.ID]) {
			e.notes = append(e.notes, n)
		}
	})
	e.Total, e.Records = int64(len(e.Messages)), len(e.notes)
	return e, err
}

// refuseNearMiss keeps a key with a pasted quote or space from passing for one
// without messages. It does not guess, since the bare key may be someone else's.
func refuseNearMiss(key string, exists func(key string) (bool, error)) error {
	for _, form := range pasted.Keys(key)[1:] {
		if found, err := exists(form); err != nil {
			return err
		} else if found {
			return outboxdb.Invalid("no message has exactly the key %+q, but some have a similar one; if you mean that, give --key %s", key, term.Word(form))
		}
	}
	return nil
}

// Erase carries out a preview in short transactions, each of which waits for a claim in
// flight. The earlier actions go first, since only the messages tell which keys to take out of them.
func (a *Admin) Erase(ctx context.Context, e *Erasure, by outboxdb.Operator, progress func()) error {
	if err := by.Check(outboxdb.Erase); err != nil {
		return err
	}
	var destinations []string
	for _, m := range e.Messages {
		destinations = append(destinations, m.Destination)
	}
	if len(destinations) == 0 && len(e.notes) > 0 {
		destinations = []string{e.notes[0].Destination}
	}
	slices.Sort(destinations)
	started, err := a.StartErasure(ctx, slices.Compact(destinations), e.notes, e.scrubber.operator(by))
	if err != nil {
		return err
	}
	defer slices.SortFunc(e.Messages, func(x, y outboxdb.Erasable) int { return cmp.Compare(x.Seq, y.Seq) })
	for _, chunk := range erasureChunks(e.Messages) {
		if err := ctx.Err(); err != nil {
			return err
		}
		// An interrupt waits for the commit, so that the result is true.
		found, err := started.Erase(context.WithoutCancel(ctx), chunk)
		if err != nil {
			return err
		}
		for i, planned := range chunk {
			switch m, exists := found[planned.ID]; {
			case !exists:
				// A relay that retains nothing deletes a row when it has sent it.
				if e.Skipped++; slices.Contains(outboxdb.Unfinished, planned.Status) {
					chunk[i].Status, chunk[i].Delivery = "sent", "sent"
				}
			case m.Erased:
				e.Skipped++
			default:
				e.Changed++
				chunk[i] = m
			}
		}
		progress()
	}
	return nil
}

// erasureChunks sorts the messages, and cuts them into parts of one lane each. Those that may still be
// sent come first, and the newest first: erasing a key's first row would let the next, also to be erased, go out.
func erasureChunks(messages []outboxdb.Erasable) (chunks [][]outboxdb.Erasable) {
	final := func(m outboxdb.Erasable) int {
		if slices.Contains(outboxdb.Unfinished, m.Status) {
			return 0
		}
		return 1
	}
	byPart := func(x, y outboxdb.Erasable) int {
		return cmp.Or(final(x)-final(y), cmp.Compare(x.Destination, y.Destination), x.Lane-y.Lane)
	}
	slices.SortFunc(messages, func(x, y outboxdb.Erasable) int { return cmp.Or(byPart(x, y), cmp.Compare(y.Seq, x.Seq)) })
	start := 0
	for i := 1; i <= len(messages); i++ {
		if i == len(messages) || i-start == chunkRows || byPart(messages[start], messages[i]) != 0 {
			chunks, start = append(chunks, messages[start:i]), i
		}
	}
	return chunks
}

// Elsewhere is what another outbox has to erase.
type Elsewhere struct {
	Outbox   string `json:"outbox"`
	Messages int64  `json:"messages"`
	Records  int    `json:"records"`
}

// ErasableElsewhere previews an erasure in all outboxes but one.
func (x *Across) ErasableElsewhere(ctx context.Context, f outboxdb.Filter, except string) ([]Elsewhere, error) {
	others := slices.DeleteFunc(slices.Clone(x.members), func(m *member) bool { return m.Outbox == except })
	all, err := each(ctx, x, others, func(ctx context.Context, a *Admin) (Elsewhere, error) {
		e, err := a.planErasure(ctx, f)
		if err != nil {
			return Elsewhere{}, err
		}
		return Elsewhere{a.Outbox, e.Total, e.Records}, nil
	})
	return slices.DeleteFunc(all, func(e Elsewhere) bool { return e.Messages == 0 && e.Records == 0 }), err
}
