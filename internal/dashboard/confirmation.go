package dashboard

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

const (
	// actionLimit is when an action starts no further step.
	actionLimit = time.Minute
	// answerLimit leaves its last step time to end.
	answerLimit = 3 * time.Minute

	outOfDate = "This is out of date: the messages have changed since the preview, so nothing was done."
)

// confirmation is a preview that someone has opened, or sent. Its address holds the
// time of the opening, so a reload or a step back is the same confirmation.
type confirmation struct {
	outboxdb.Identity
	verb outboxdb.Verb
	sent bool
	note string
	// address is its own, from the page's folder.
	address string
}

// actions is what the outbox and the inbox each bring to a confirmation.
type actions interface {
	now(context.Context) (time.Time, error)
	// recorded returns the address of the action that it would repeat, or "".
	recorded(context.Context, confirmation) (string, error)
	// confirm shows what would change. If the confirmation was sent and has seen just that, it acts.
	confirm(*request, confirmation) (view, error)
}

// confirming serves a preview and takes its form. Once that is carried out, both lead to the action's page.
func (d *Dashboard) confirming(a actions, verb outboxdb.Verb) pageFunc {
	return d.private(func(r *request) (view, error) {
		if query := r.URL.Query(); r.Method != http.MethodPost && !query.Has("opened") {
			now, err := a.now(r.Context())
			query.Set("opened", now.UTC().Format(time.RFC3339Nano))
			return view{redirect: string(verb) + "?" + query.Encode()}, err
		}
		c, err := readConfirmation(r, verb)
		if err != nil {
			return view{}, err
		}
		// The second click of two waits here, until the first is on record.
		for turn := !c.sent; ; {
			if address, err := a.recorded(r.Context(), c); address != "" || err != nil {
				return view{redirect: address}, err
			} else if turn {
				break
			}
			select {
			case d.acting <- struct{}{}:
				defer func() { <-d.acting }()
				turn = true
			case <-time.After(250 * time.Millisecond):
				if deadline, _ := r.Context().Deadline(); time.Until(deadline) < d.readLimit/2 {
					return problem(http.StatusConflict, "Another action is running", "Reload in a moment. Yours happens once, however often you confirm it.", nil), nil
				}
			}
		}
		v, err := a.confirm(r, c)
		if v.status == http.StatusConflict { // another relay may just have carried it out
			if address, err := a.recorded(r.Context(), c); address != "" || err != nil {
				return view{redirect: address}, err
			}
		}
		return v, err
	})
}

func readConfirmation(r *request, verb outboxdb.Verb) (c confirmation, err error) {
	query := r.URL.Query()
	c.verb, c.sent = verb, r.Method == http.MethodPost
	if err := r.ParseForm(); err != nil {
		return c, outboxdb.Invalid("the form cannot be read: %w", err)
	}
	if c.Opened, err = time.Parse(time.RFC3339Nano, cmp.Or(query.Get("opened"), r.PostFormValue("until"))); err != nil {
		return c, outboxdb.Invalid("it does not say when its preview was opened: start again from the list")
	}
	query.Set("opened", c.Opened.Format(time.RFC3339Nano))
	c.address = string(verb) + "?" + query.Encode()
	// The ticket goes on record beside the key, and an erasure removes both.
	c.Ticket = fmt.Sprintf("%x", sha256.Sum256([]byte(query.Encode())))

	form := r.PostForm
	if held, err := r.Cookie(heldName(r)); err == nil && !c.sent {
		form, _ = url.ParseQuery(held.Value)
		setCookie(r, held.Name, "", -time.Second)
	}
	c.Seen, c.note = form.Get("seen"), strings.TrimSpace(form.Get("note"))
	return c, nil
}

// hold keeps a form that came without a sign-in in its browser, for when that
// returns to the preview. A reason does not belong in an address, which proxies log.
func hold(r *request) {
	const maxCookie = 4000
	form := url.Values{"seen": {r.PostFormValue("seen")}, "note": {r.PostFormValue("note")}}
	if len(form.Encode()) > maxCookie {
		form.Del("note")
	}
	setCookie(r, heldName(r), form.Encode(), time.Hour)
}

func heldName(r *request) string {
	digest := sha256.Sum256([]byte(r.URL.Query().Encode()))
	return fmt.Sprintf("relay_held_%x", digest[:8])
}

// verdict says whether to act, given what the messages are now, and if not, how to ask again.
func (c confirmation) verdict(seen string, total int64) (act bool, status int, problem string) {
	switch {
	case (c.sent || c.Seen != "") && (total == 0 || seen != c.Seen):
		return false, http.StatusConflict, outOfDate
	case !c.sent && c.Seen != "":
		return false, http.StatusOK, "Your sign-in had ended, so this is not done yet. Confirm it again."
	}
	return c.sent, http.StatusOK, ""
}

// unhurried gives an action its time. A closed tab must not leave it half done.
func unhurried(r *request) (context.Context, context.CancelFunc) {
	_ = http.NewResponseController(r.response).SetWriteDeadline(time.Now().Add(answerLimit))
	return context.WithTimeout(context.WithoutCancel(r.Context()), actionLimit)
}

// failed explains an action that ended with an error. Repeating it does not mend a missing grant.
func failed(verb outboxdb.Verb, extent, otherwise string, err error) view {
	if outboxdb.IsDenied(err) {
		return problem(http.StatusForbidden, "This relay's database role may not "+string(verb), extent+" The role needs the grants below.", err)
	}
	return problem(http.StatusServiceUnavailable, "The "+string(verb)+" did not finish", extent+" "+otherwise, err)
}
