package admin

import (
	"context"
	"fmt"
	"slices"

	"github.com/google/uuid"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// InboxErasure is an Erasure in the inbox.
type InboxErasure struct {
	Verb     outboxdb.Verb      `json:"action"`
	Total    int64              `json:"total"`
	Messages []inboxdb.Erasable `json:"messages"`
	// Digests counts those of the key that have outlasted its messages.
	Digests       int       `json:"digests"`
	AlreadyErased int       `json:"already_erased"`
	Refused       []Refusal `json:"refused"`
	Changed       int64     `json:"changed"`
	// Parked has the numbers of other messages that shared an erased id, and now wait for an operator.
	Parked []int64 `json:"parked,omitempty"`

	store inboxdb.Store
	who   inboxdb.Subject
}

// PreviewInboxErasure finds what all consumers hold of a subject.
func PreviewInboxErasure(ctx context.Context, store inboxdb.Store, who inboxdb.Subject) (*InboxErasure, error) {
	if err := outboxdb.CheckText(who.MessageIDs...); err != nil {
		return nil, err
	}
	// A producer may write a UUID in any form, and so may the operator.
	wider := who
	wider.MessageIDs = slices.Clone(who.MessageIDs)
	for _, id := range who.MessageIDs {
		wider.MessageIDs = append(wider.MessageIDs, usualForm(id))
	}
	found, err := store.Erasables(ctx, wider, maxPlan+1)
	if err != nil {
		return nil, err
	} else if len(found) > maxPlan {
		return nil, outboxdb.Invalid("over %s match, which is more than one erasure takes", term.Plural(maxPlan, "message"))
	}
	e := &InboxErasure{Verb: outboxdb.Erase, Messages: []inboxdb.Erasable{}, Refused: []Refusal{}, store: store, who: who}
	numbers, ids := map[int64]bool{}, map[string]bool{}
	for _, m := range found {
		if numbers[m.ID], ids[m.MessageID] = m.ID != 0, true; m.Erased {
			e.AlreadyErased++
		} else {
			e.Messages = append(e.Messages, m)
		}
	}
	e.Total = int64(len(e.Messages))
	for _, number := range who.Numbers {
		if !numbers[number] {
			e.Refused = append(e.Refused, Refusal{ID: fmt.Sprint(number), Why: "no stored message has this number; if it is a message's own id, give it with --message-id"})
		}
	}
	for _, id := range who.MessageIDs {
		if !ids[id] && !ids[usualForm(id)] {
			e.Refused = append(e.Refused, Refusal{ID: id, Why: "no consumer has stored or claimed it"})
		}
	}
	if who.Key == nil {
		return e, nil
	}
	if e.Digests, err = store.StrayEntries(ctx, who.Key); err == nil && e.Total == 0 {
		err = refuseNearMiss(string(who.Key), func(key string) (bool, error) {
			found, err := store.Erasables(ctx, inboxdb.Subject{Key: []byte(key)}, 1)
			return len(found) > 0, err
		})
	}
	return e, err
}

func usualForm(id string) string {
	if parsed, err := uuid.Parse(id); err == nil {
		return parsed.String()
	}
	return id
}

// Apply erases in short transactions. The newest go first, so that none frees another that is also to be erased.
func (e *InboxErasure) Apply(ctx context.Context, by outboxdb.Operator) error {
	if err := by.Check(outboxdb.Erase); err != nil {
		return err
	}
	keys, own := map[string]bool{string(e.who.Key): true}, map[int64]bool{}
	for _, m := range e.Messages {
		keys[string(m.Key)], own[m.ID] = true, true
	}
	by = newScrubber(keys).operator(by)
	erasure := &inboxdb.Erasure{Actor: by.Name, Reason: by.Reason}
	defer func() {
		e.Parked = slices.DeleteFunc(erasure.Parked, func(number int64) bool { return own[number] })
		slices.Sort(e.Parked)
	}()
	chunks := slices.Collect(slices.Chunk(e.Messages, chunkRows))
	if len(chunks) == 0 {
		chunks = append(chunks, nil) // for the digests
	}
	for _, chunk := range slices.Backward(chunks) {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := e.store.Erase(ctx, erasure, chunk, e.who.Key); outboxdb.IsDenied(err) {
			return fmt.Errorf("%w; docs/inbox.md lists the grants that it needs", err)
		} else if err != nil {
			return err
		}
		e.Changed += int64(len(chunk))
	}
	return nil
}
