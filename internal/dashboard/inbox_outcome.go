package dashboard

import (
	"crypto/rand"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

const (
	mostRemembered = 200
	// workerPatience is how long a message may be due before a page doubts that it has a worker.
	workerPatience = 10 * time.Second
)

// mending is an action on the inbox.
type mending struct {
	id string
	outboxdb.Action
	outboxdb.Identity
	messages []int64
}

// journal has this process's latest actions, since the inbox has no table for them.
// That none happens twice rests on the rows' versions, and not on this.
type journal struct {
	mu     sync.Mutex
	newest []*mending
}

func (j *journal) add(c confirmation, actor string, messages []int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	m := &mending{rand.Text(), outboxdb.Action{At: time.Now().UTC(), Verb: c.verb, Actor: actor}, c.Identity, messages}
	j.newest = slices.Insert(j.newest[:min(len(j.newest), mostRemembered-1)], 0, m)
}

func (j *journal) find(matches func(*mending) bool) []*mending {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(j.newest), func(m *mending) bool { return !matches(m) })
}

func (p *inboxPages) action(r *request) (view, error) {
	found := p.journal.find(func(m *mending) bool { return m.id == r.FormValue("id") })
	if len(found) == 0 {
		return problem(http.StatusNotFound, "No such action",
			"The inbox's actions are remembered only by the process that took them, until it stops. Its log has them too.", nil), nil
	}
	m := found[0]
	page, total := actionPage{Action: m.Action}, int64(len(m.messages))
	if m.Verb == outboxdb.Retry {
		left, err := p.store.List(r.Context(), inboxdb.Filter{IDs: m.messages}, 0, mostMended)
		if err != nil {
			return view{}, err
		}
		p.follow(&page, m, left.Messages)
	}
	return actionView(m.Verb, total, total, page), nil
}

// follow sorts a retry's messages by what has become of them. left has those that are still in the inbox.
func (p *inboxPages) follow(page *actionPage, m *mending, left []inboxdb.Summary) {
	parked := fate{Tone: "bad", Status: "parked again", Link: "messages?state=parked"}
	behind := fate{Tone: "warn", Status: "held", Text: "behind an earlier message of the same key", Link: "messages"}
	due := fate{Tone: "blue", Status: "due", Text: "for a worker to take", Link: "messages?state=retrying"}
	tried := fate{Tone: "warn", Status: "being tried", Link: "messages?state=retrying"}
	for _, s := range left {
		f := &tried
		switch {
		case s.RunAfter == nil:
			f = &parked
		case s.Attempts == 0 && s.Behind != nil:
			f = &behind
		case s.Attempts == 0:
			f = &due
		}
		if f.Messages++; f == &parked || f == &tried {
			f.Error = s.Error
		}
		if f.Messages == 1 && len(left) == 1 {
			f.Link = "message?id=" + strconv.FormatInt(s.ID, 10)
		}
	}
	gone := fate{Messages: int64(len(m.messages) - len(left)), Tone: "good", Status: "done", Text: "and out of the inbox: run, unless a command or another dashboard discarded them"}
	lines := []fate{parked, tried, due, behind}
	for _, other := range p.journal.find(func(o *mending) bool { return o.Verb == outboxdb.Discard && slices.Contains(m.messages, o.messages[0]) }) {
		gone.Messages--
		lines = append(lines, fate{Messages: 1, Tone: "grey", Status: "discarded", Text: "after " + admin.Did(&other.Action)})
	}
	page.Fates = slices.DeleteFunc(append(lines, gone), func(f fate) bool { return f.Messages <= 0 })

	if parked.Messages > 0 {
		page.Notices = append(page.Notices, notice{Tone: "bad", Title: messagesAre(outboxdb.Count{N: parked.Messages}) + " parked again.", Advice: "Mend the cause before you retry."})
	}
	if waiting := int64(len(left)) - parked.Messages; waiting > 0 {
		page.Live = true
		page.Notices = append(page.Notices, notice{Tone: "blue", Title: "Retrying " + term.Plural(waiting, "message") + ".", Advice: "This page follows them."})
	}
	if due.Messages > 0 && time.Since(m.At) > workerPatience {
		page.Notices = append(page.Notices, notice{Tone: "warn", Title: "No worker has taken " + term.Plural(due.Messages, "message") + " yet.",
			Advice: "Nothing moves unless one runs under the consumer's exact name."})
	}
}
