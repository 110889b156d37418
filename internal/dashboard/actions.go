package dashboard

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

type confirmPage struct {
	*admin.Plan
	Action, Back, Until string
	Note, Problem       string
	// Meanwhile says who has changed what since the preview was opened.
	Meanwhile  []string
	Standstill *admin.Problem
	Elsewhere  []outboxdb.Match
	frame
}

func (d *Dashboard) now(ctx context.Context) (time.Time, error) { return d.config.Admin.Now(ctx) }

func (d *Dashboard) recorded(ctx context.Context, c confirmation) (string, error) {
	action, err := d.config.Admin.ActionWith(ctx, c.verb, d.config.Destination, c.Identity)
	if action == 0 {
		return "", err
	}
	return actionAddress(action), err
}

func actionAddress(id any) string { return fmt.Sprint("action?id=", id) }

// confirm plans again, as another relay may have served the preview. It leaves
// out what was written since.
func (d *Dashboard) confirm(r *request, c confirmation) (view, error) {
	f := d.selection(r)
	var until time.Time
	if c.sent {
		var err error
		if until, err = time.Parse(time.RFC3339Nano, r.PostFormValue("until")); err != nil {
			return view{}, outboxdb.Invalid("it does not say what was previewed: start again from the list")
		} else if len(f.IDs) == 0 {
			f.Until = until
		}
	}
	plan, err := d.config.Admin.Preview(r.Context(), c.verb, f)
	if err != nil {
		return view{}, err
	} else if !c.sent {
		until = plan.At
	}
	act, status, why := c.verdict(plan.Fingerprint(), plan.Total)
	if act {
		by := outboxdb.Operator{Name: r.operator + " via the dashboard", Reason: c.note}
		if err = by.Check(c.verb); err == nil {
			return d.carryOut(r, c, plan, by), nil
		}
		status, why = http.StatusBadRequest, "Nothing was done: "+err.Error()+"."
	}

	page := confirmPage{Plan: plan, Action: c.address, Back: "dead", Until: until.Format(time.RFC3339Nano), Note: c.note, Problem: why, frame: r.frame}
	f, _ = f.Cleaned() // the preview has checked it
	if len(f.IDs) == 1 {
		page.Back = "message?id=" + f.IDs[0]
	}
	if status == http.StatusConflict || plan.Total == 0 {
		if page.Meanwhile, err = d.meanwhile(r.Context(), c, f.IDs); err != nil {
			return view{}, err
		}
	}
	if plan.Total == 0 && len(f.IDs) == 0 {
		if page.Elsewhere, err = d.elsewhere(r, c.verb, f); err != nil {
			return view{}, err
		}
	}
	if c.verb == outboxdb.Retry && plan.Total > 0 {
		service, err := d.config.Admin.Service(r.Context(), d.config.Destination)
		if err != nil {
			return view{}, err
		}
		page.Standstill = d.standstill(service)
	}
	return view{status: status, Template: "confirm", Title: "Confirm the " + string(c.verb), Data: page}, nil
}

// meanwhile tells what has happened to these messages since the preview, or without ids, in their destination.
func (d *Dashboard) meanwhile(ctx context.Context, c confirmation, ids []string) (lines []string, _ error) {
	if len(ids) == 0 {
		actions, err := d.config.Admin.ActionsSince(ctx, d.config.Destination, c.Opened)
		for i := range actions {
			lines = append(lines, "Since the preview, there was "+admin.Did(&actions[i])+".")
		}
		return lines, err
	}
	fates, err := d.config.Admin.Fates(ctx, d.config.Destination, ids, c.Opened)
	for _, f := range fates {
		if f.Other != nil || admin.TooLate(c.verb, f) {
			lines = append(lines, admin.Tell(c.verb, f))
		}
	}
	if len(fates) == 0 && c.sent {
		lines = append(lines, "Too late: it is no longer in the outbox. Retention removes messages that were sent or discarded.")
	}
	return lines, err
}

func (d *Dashboard) carryOut(r *request, c confirmation, plan *admin.Plan, by outboxdb.Operator) view {
	ctx, cancel := unhurried(r)
	defer cancel()
	action, result, err := d.config.Admin.ApplyOnce(ctx, plan, by, c.Identity)
	d.status.outdated.Store(true)
	d.config.Log.Info("an operator used the dashboard", "action", c.verb, "operator", term.Line(r.operator), "messages", result.Changed)
	switch {
	case err == nil:
		return view{redirect: actionAddress(action)}
	case result.Changed == 0 && outboxdb.SQLState(err) != "":
		return failed(c.verb, "Nothing was changed.", "Mend the cause, then reload.", err)
	case errors.Is(err, context.DeadlineExceeded):
		err = errors.New("the dashboard gives an action " + term.Duration(actionLimit))
	}
	return failed(c.verb, fmt.Sprintf("It changed at least %d of %s.", result.Changed, term.Plural(plan.Total, "message")),
		"Reload to see which. For the rest, open a new preview or use "+d.command(string(c.verb))+".", err)
}
