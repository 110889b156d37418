package dashboard

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"

	"github.com/dustin/go-humanize"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// actionPage says who did an action, and follows its messages.
type actionPage struct {
	Heading string
	outboxdb.Action
	Notices []notice
	Fates   []fate
	Live    bool // more is to come
}

// fate is a line about some of an action's messages.
type fate struct {
	Messages           int64
	Tone, Status, Text string
	Link, Error        string
}

func actionView(verb outboxdb.Verb, changed, total int64, page actionPage) view {
	page.Heading = map[outboxdb.Verb]string{outboxdb.Retry: "Retried ", outboxdb.Discard: "Discarded "}[verb]
	if changed < total {
		page.Heading += humanize.Comma(changed) + " of "
	}
	page.Heading += term.Plural(total, "message")
	return view{Template: "action", Title: page.Heading, Data: page}
}

func (d *Dashboard) action(r *request) (view, error) {
	id, _ := strconv.ParseInt(r.FormValue("id"), 10, 64)
	o, err := d.config.Admin.Outcome(r.Context(), d.config.Destination, id)
	if err != nil {
		return view{}, err
	} else if o == nil {
		return problem(http.StatusNotFound, "No such action", "This destination has no record of it.", nil), nil
	}
	page := actionPage{Action: o.Action}
	changed, leftAlone := map[string]int64{}, o.Total-o.Changed
	unseen := o.Changed
	for _, f := range o.Fates {
		if !f.Changed || admin.TooLate(o.Verb, f) {
			page.Notices = append(page.Notices, notice{Tone: "warn", Title: admin.Tell(o.Verb, f), Link: fateLink(f), LinkText: "Look"})
		}
		if !f.Changed {
			leftAlone -= f.Messages
			continue
		}
		changed[f.Status] += f.Messages
		unseen -= f.Messages
		page.Fates = append(page.Fates, describeFate(o.Verb, f))
	}
	whole := o.Total <= outboxdb.MostFollowed
	if unseen > 0 {
		page.Fates = append(page.Fates, unseenFate(o.Verb, unseen, whole))
	}
	switch messages := term.Plural(leftAlone, "message"); {
	case leftAlone > 0 && whole:
		page.Notices = append(page.Notices, notice{Tone: "warn", Title: "Too late for " + messages + ".", Advice: "Retention has removed them, so they were sent or discarded before."})
	case leftAlone > 0:
		page.Notices = append(page.Notices, notice{Tone: "warn", Title: "Not changed: " + messages + ".", Advice: "They had moved on, or the action has not reached them."})
	}

	waiting := changed["pending"] + changed["retrying"] + changed["held"] + changed["scheduled"]
	page.Live = waiting > 0 || o.Changed < o.Total && o.Now.Sub(o.At) < answerLimit
	if o.Verb == outboxdb.Retry {
		page.Notices = slices.Concat(d.retryNotices(o, changed, waiting), page.Notices)
	}
	return actionView(o.Verb, o.Changed, o.Total, page), nil
}

func (d *Dashboard) retryNotices(o *outboxdb.Outcome, changed map[string]int64, waiting int64) (all []notice) {
	if dead := changed["dead"]; dead > 0 {
		all = append(all, notice{Tone: "bad", Title: messagesAre(outboxdb.Count{N: dead}) + " dead again.",
			Advice: "Mend the cause before you retry.", Link: "dead", LinkText: "See the dead letters"})
	}
	if waiting > 0 {
		all = append(all, notice{Tone: "blue", Title: "Retrying " + term.Plural(waiting, "message") + ".", Advice: "This page follows them."})
		if p := d.standstill(o.Service); p != nil {
			all = append(all, notice{Tone: "warn", Title: p.Text + ".", Advice: p.Next + "."})
		}
	}
	if changed["sent"] == o.Total {
		all = append(all, notice{Tone: "good", Title: messagesAre(outboxdb.Count{N: o.Total}) + " sent."})
	}
	return all
}

// standstill counts this relay too, whose connections a pooler can hide.
func (d *Dashboard) standstill(s outboxdb.Service) *admin.Problem {
	s.Relays++
	if p := d.config.Admin.Standstill(d.config.Destination, s); p != nil || d.config.Engine.Ready() == nil {
		return p
	}
	return &admin.Problem{Text: "This relay is not sending", Next: "Nothing moves unless another relay does; the overview says why"}
}

func fateLink(f outboxdb.Fate) string {
	if f.Messages == 1 {
		return "message?id=" + f.Example
	}
	return "messages?status=" + f.Status
}

func describeFate(verb outboxdb.Verb, f outboxdb.Fate) fate {
	line := fate{Messages: f.Messages, Tone: f.Status, Status: f.Status, Link: fateLink(f)}
	switch {
	case f.Other != nil:
		line.Text = "after " + admin.Did(f.Other)
	case verb == outboxdb.Discard && f.Status == "sent" && f.Replayed:
		line.Text = "earlier, so only the replay was given up"
	}
	if f.Status == "dead" || f.Status == "retrying" {
		line.Error = f.Error
	}
	return line
}

// unseenFate tells of messages that an action changed, and that were not found or not looked for.
func unseenFate(verb outboxdb.Verb, n int64, lookedFor bool) fate {
	switch {
	case verb == outboxdb.Discard && lookedFor:
		return fate{Messages: n, Tone: "grey", Status: "discarded", Text: "and removed since"}
	case verb == outboxdb.Discard:
		return fate{Messages: n, Tone: "grey", Status: "discarded", Text: "as well"}
	case lookedFor:
		return fate{Messages: n, Tone: "grey", Status: "finished", Text: "and removed by retention: sent, unless they expired or were discarded"}
	}
	return fate{Messages: n, Tone: "grey", Status: "no longer failing",
		Text: fmt.Sprintf("only the first %s are followed further than that", humanize.Comma(outboxdb.MostFollowed))}
}
