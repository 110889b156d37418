package dashboard

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"hash/crc32"
	"net"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

const (
	sessionLife  = 12 * time.Hour
	maxNameBytes = 100
)

// A session is a name and an end, signed with the token. So it holds on every
// relay that shares the token, and a new token ends it.
func seal(token, name string, until time.Time) string {
	claim := fmt.Sprintf("%d.%s", until.Unix(), base64.RawURLEncoding.EncodeToString([]byte(name)))
	return claim + "." + sign(token, claim)
}

// unseal returns the name in a session that is genuine and current, or "".
func unseal(token, session string) string {
	parts := strings.Split(session, ".")
	if token == "" || len(parts) != 3 || !hmac.Equal([]byte(parts[2]), []byte(sign(token, parts[0]+"."+parts[1]))) {
		return ""
	}
	until, _ := strconv.ParseInt(parts[0], 10, 64)
	if time.Now().Unix() >= until {
		return ""
	}
	name, _ := base64.RawURLEncoding.DecodeString(parts[1])
	return string(name)
}

func sign(token, claim string) string {
	mac := hmac.New(sha256.New, []byte(token))
	mac.Write([]byte(claim))
	return base64.RawURLEncoding.EncodeToString(mac.Sum(nil))
}

// Browsers share cookies between ports, so each address gets its own name.
func cookieName(r *http.Request) string {
	return fmt.Sprintf("relay_session_%08x", crc32.ChecksumIEEE([]byte(r.Host)))
}

func setCookie(r *request, name, value string, life time.Duration) {
	http.SetCookie(r.response, &http.Cookie{
		Name: name, Value: value, MaxAge: int(life.Seconds()), HttpOnly: true,
		// Lax keeps a link from an alert working. A proxy may end TLS, so only the browser knows of it.
		SameSite: http.SameSiteLaxMode, Secure: strings.HasPrefix(r.Header.Get("Origin"), "https://"),
	})
}

// operator returns the name of whoever is signed in, or "".
func (d *Dashboard) operator(r *http.Request) string {
	cookie, cookieErr := r.Cookie(cookieName(r))
	token, tokenErr := d.config.Token()
	if cookieErr != nil || tokenErr != nil || token == "" {
		return ""
	}
	return d.gate.nameIn(r, token, cookie.Value)
}

// private serves a page to operators, and the sign-in form to anyone else.
func (d *Dashboard) private(page pageFunc) pageFunc {
	return func(r *request) (view, error) {
		if r.operator != "" {
			return page(r)
		}
		form := signInForm{Next: r.Here}
		if r.Method == http.MethodPost {
			hold(r)
			form.Problem = "Your sign-in has ended, so that is not done yet. Sign in to return to it."
		}
		return d.signInView(r, http.StatusForbidden, form), nil
	}
}

type signInForm struct {
	Enabled             bool
	Next, Name, Problem string
	// Root is where the form is sent. The cookie holds for all that lies below it.
	Root string
}

func (d *Dashboard) signInView(r *request, status int, form signInForm) view {
	token, err := d.config.Token()
	form.Enabled, form.Root = token != "" || err != nil, r.Root
	return view{status: status, Template: "signin", Title: "Sign in", Data: form}
}

func (d *Dashboard) signInPage(r *request) (view, error) {
	return d.signInView(r, http.StatusOK, signInForm{Next: cmp.Or(r.FormValue("next"), r.Folder)}), nil
}

// ownPage matches the only places that signing in leads to.
var ownPage = regexp.MustCompile(`^(outbox/[\w.~-]*,[\w.~-]*/)?[a-z]*(\?[!-~]*)?$`)

func onward(next string) view { return view{redirect: "./" + ownPage.FindString(next)} }

func (d *Dashboard) signIn(r *request) (view, error) {
	form := signInForm{Next: r.PostFormValue("next"), Name: strings.TrimSpace(r.PostFormValue("name"))}
	token, err := d.config.Token()
	if err != nil {
		d.config.Log.Error("the dashboard cannot read its token", "error", err)
		form.Problem = "The relay cannot read its token. Its log says why."
		return d.signInView(r, http.StatusForbidden, form), nil
	}
	switch right, tried := d.gate.isToken(r.Request, token, strings.TrimSpace(r.PostFormValue("token"))); {
	case !tried:
		r.response.Header().Set("Retry-After", strconv.Itoa(int(longestTurn.Seconds())))
		form.Problem = "Too many wrong tokens have come from your address, so this one was not looked at. Try again in a few seconds."
		return d.signInView(r, http.StatusTooManyRequests, form), nil
	case !right:
		form.Problem = "That is not this relay's token."
	case form.Name == "" || len(form.Name) > maxNameBytes || outboxdb.CheckText(form.Name) != nil:
		form.Problem = fmt.Sprintf("Give your name, in up to %d bytes. It is recorded with what you do.", maxNameBytes)
	default:
		session := seal(token, form.Name, time.Now().Add(sessionLife))
		d.gate.remember(token, session)
		setCookie(r, cookieName(r.Request), session, sessionLife)
		return onward(form.Next), nil
	}
	return d.signInView(r, http.StatusForbidden, form), nil
}

func (d *Dashboard) signOut(r *request) (view, error) {
	setCookie(r, cookieName(r.Request), "", -time.Second)
	return onward(r.PostFormValue("next")), nil
}

const (
	contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
		"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
	maxFormBytes = 64 << 10
)

// guard keeps other sites from reading the pages or sending their forms.
func guard(hosts []string, next http.Handler) http.Handler {
	next = http.NewCrossOriginProtection().Handler(http.MaxBytesHandler(next, maxFormBytes))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header := w.Header()
		header.Set("Content-Security-Policy", contentPolicy)
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Cross-Origin-Resource-Policy", "same-origin")
		header.Set("Referrer-Policy", "same-origin")
		header.Set("Cache-Control", "no-store")
		if host := Hostname(r.Host); !answersTo(host, hosts) {
			http.Error(w, fmt.Sprintf("The dashboard does not answer to the name %.255q. Add it to RELAY_ADMIN_HOSTS, "+
				"or use an IP address or localhost.", host), http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// answersTo refuses names that a stranger could point at this machine, which
// would make their page and the dashboard one origin. An address has no such trick.
func answersTo(host string, named []string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil || host == "localhost" || slices.Contains(named, host)
}

// Hostname returns the lower-case host alone of a host, host:port or URL.
func Hostname(text string) string {
	if _, rest, isURL := strings.Cut(text, "://"); isURL {
		text, _, _ = strings.Cut(rest, "/")
	}
	if host, _, err := net.SplitHostPort(text); err == nil {
		text = host
	}
	return strings.ToLower(strings.TrimSuffix(strings.Trim(text, "[]"), "."))
}
