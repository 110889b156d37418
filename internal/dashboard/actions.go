package dashboard

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

const (
	// actionLimit is when an action starts no further step.
	actionLimit = time.Minute
	// answerLimit leaves its last step time to end.
	answerLimit = 3 * time.Minute
)

type confirmPage struct {
	*admin.Plan
	Action, Back, Until string
	Note, Problem       string
	frame
}

func confirmView(r *request, plan *admin.Plan, until time.Time, status int, problem string) view {
	page := confirmPage{
		Plan: plan, Action: string(plan.Verb) + "?" + r.URL.Query().Encode(), Back: "dead",
		Until: until.Format(time.RFC3339Nano), Note: r.PostFormValue("note"), Problem: problem, frame: r.frame,
	}
	if id, err := outboxdb.ParseID(r.URL.Query().Get("id")); err == nil {
		page.Back = "message?id=" + id
	}
	return view{status: status, Template: "confirm", Title: "Confirm the " + string(plan.Verb), Data: page}
}

func (d *Dashboard) preview(verb outboxdb.Verb) pageFunc {
	return func(r *request) (view, error) {
		plan, err := d.config.Admin.Preview(r.Context(), verb, d.selection(r))
		if err != nil {
			return view{}, err
		}
		return confirmView(r, plan, plan.At, http.StatusOK, ""), nil
	}
}

// apply plans again, as another relay may have served the preview. It leaves
// out what was written since, and asks anew unless the messages are those shown.
func (d *Dashboard) apply(verb outboxdb.Verb) pageFunc {
	return func(r *request) (view, error) {
		until, err := time.Parse(time.RFC3339Nano, r.PostFormValue("until"))
		if err != nil {
			return problem(http.StatusBadRequest, "That request is not valid", "Nothing was changed. Start again from the preview.", nil), nil
		}
		if !d.acting.TryLock() {
			return problem(http.StatusConflict, "Another action is running", "Nothing was changed. Go back and try again in a moment.", nil), nil
		}
		defer d.acting.Unlock()

		f := d.selection(r)
		if len(f.IDs) == 0 {
			f.Until = until
		}
		plan, err := d.config.Admin.Preview(r.Context(), verb, f)
		if err != nil {
			return view{}, err
		}
		if plan.Total == 0 || plan.Fingerprint() != r.PostFormValue("seen") {
			return confirmView(r, plan, until, http.StatusConflict, "The messages have changed since the preview, so nothing was done."), nil
		}
		return d.carryOut(r, plan, until), nil
	}
}

func (d *Dashboard) carryOut(r *request, plan *admin.Plan, until time.Time) view {
	_ = http.NewResponseController(r.response).SetWriteDeadline(time.Now().Add(answerLimit))
	// A closed tab must not leave it half done.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), actionLimit)
	defer cancel()
	by := outboxdb.Operator{Name: r.operator + " via the dashboard", Reason: strings.TrimSpace(r.PostFormValue("note"))}
	result, err := d.config.Admin.Apply(ctx, plan, by, admin.Options{})
	if errors.Is(err, outboxdb.ErrInvalid) {
		return confirmView(r, plan, until, http.StatusBadRequest, "Nothing was done: "+err.Error()+".")
	}
	d.status.outdated.Store(true)
	d.config.Log.Info("an operator used the dashboard", "action", plan.Verb, "operator", term.Line(r.operator), "messages", result.Changed)
	if err != nil {
		return problem(http.StatusServiceUnavailable, "The "+string(plan.Verb)+" did not finish",
			fmt.Sprintf("It changed at least %d of %s. Repeat it for the rest, or use %s.",
				result.Changed, term.Plural(plan.Total, "message"), d.command(string(plan.Verb))), err)
	}
	if id, err := outboxdb.ParseID(r.URL.Query().Get("id")); err == nil {
		return view{redirect: "message?id=" + id}
	}
	return view{redirect: fmt.Sprintf("dead?%s=%d&skipped=%d", plan.Verb, result.Changed, result.Skipped)}
}
