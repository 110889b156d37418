package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pasted"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// Reading is one thing that a pasted text may stand for.
type Reading struct {
	Kind string `json:"kind"` // id, key, id_start or id_end
	Text string `json:"text"`
}

// Filter selects what it stands for, in a destination or in all.
func (r Reading) Filter(destination string) outboxdb.Filter {
	f := outboxdb.Filter{Destination: destination}
	switch r.Kind {
	case "id":
		f.IDs = []string{r.Text}
	case "key":
		f.Key = &r.Text
	case "id_start":
		f.IDStart = r.Text
	case "id_end":
		f.IDEnd = r.Text
	}
	return f
}

// String is safe to print.
func (r Reading) String() string {
	return fmt.Sprintf(map[string]string{
		"id": "the id %s", "key": "the key %s", "id_start": "an id that starts with %s",
		"id_end": "an id that ends with %s, among unfinished and recent messages",
	}[r.Kind], term.Cut(term.Word(r.Text), 300))
}

// Readings returns what a text may stand for. The first that a message has is meant.
func Readings(text string) []Reading {
	all := readings(text)
	// The pages and commands spell out what cannot be seen, and people copy that too.
	spelled, err := strconv.Unquote(`"` + strings.ReplaceAll(text, `"`, `\"`) + `"`)
	if err == nil && spelled != text && outboxdb.CheckText(spelled) == nil {
		for _, r := range readings(spelled) {
			if !slices.Contains(all, r) {
				all = append(all, r)
			}
		}
	}
	return all
}

func readings(text string) (all []Reading) {
	id, isID := pasted.ID(text)
	keys := pasted.Keys(text)
	// A key can look like an id in braces, so what was given exactly goes first.
	if text != id {
		all, keys = append(all, Reading{"key", text}), keys[1:]
	}
	if isID {
		all = append(all, Reading{"id", id})
	}
	for _, key := range keys {
		all = append(all, Reading{"key", key})
	}
	for _, within := range pasted.IDsWithin(text) {
		if within != id {
			all = append(all, Reading{"id", within})
		}
	}
	if start, ok := pasted.IDStart(text); ok {
		all = append(all, Reading{"id_start", start})
	}
	if end, ok := pasted.IDEnd(text); ok {
		all = append(all, Reading{"id_end", end})
	}
	return all
}

// Lister is one outbox, or several.
type Lister interface {
	List(ctx context.Context, f outboxdb.Filter, after string, limit int) (*outboxdb.Page, error)
}

// Search returns the first of the readings that has messages, with a page of them. The page is empty if none has.
func Search(ctx context.Context, in Lister, readings []Reading, destination string, limit int) (Reading, *outboxdb.Page, error) {
	var refused error
	for _, r := range readings {
		page, err := in.List(ctx, r.Filter(destination), "", limit)
		if errors.Is(err, outboxdb.ErrInvalid) { // among too many destinations, only an id can be found
			refused = err
			continue
		}
		// A key may have too many messages in other destinations for one page to get past.
		if err != nil || len(page.Messages) > 0 || r.Kind == "key" && page.Next != "" {
			return r, page, err
		}
	}
	return Reading{}, &outboxdb.Page{Messages: []outboxdb.Message{}}, refused
}

// SimilarKey returns the key that this one may be a pasted form of. That is "" if this one has messages itself.
func SimilarKey(ctx context.Context, in Lister, key, destination string) (string, error) {
	keys := slices.DeleteFunc(Readings(key), func(r Reading) bool { return r.Kind != "key" })
	if len(keys) == 1 {
		return "", nil
	}
	found, _, err := Search(ctx, in, keys, destination, 1)
	if err != nil || found.Text == key {
		return "", err
	}
	return found.Text, nil
}

// SearchInbox narrows a filter to what a pasted text stands for. An inbox's
// message ids are any text, so they are tried in the same forms as keys.
func SearchInbox(ctx context.Context, store inboxdb.Store, f inboxdb.Filter, text string) (_ inboxdb.Filter, lookedFor []string, err error) {
	var forms []string
	for _, r := range Readings(text) {
		if r.Kind == "id" || r.Kind == "key" {
			forms = append(forms, r.Text)
			if said := "the id or key " + term.Cut(term.Word(r.Text), 300); !slices.Contains(lookedFor, said) {
				lookedFor = append(lookedFor, said)
			}
		}
	}
	if known, err := store.FirstKnown(ctx, forms); err != nil || known != "" {
		f.IDOrKey = known
		return f, []string{"the id or key " + term.Cut(term.Word(known), 300)}, err
	}
	f.IDOrKey = text
	if start := strings.ToLower(pasted.Bare(text)); len(start) >= pasted.LeastStart {
		f.IDOrKey, f.IDStart = "", start
		lookedFor = append(lookedFor, Reading{"id_start", start}.String())
	}
	return f, lookedFor, nil
}
