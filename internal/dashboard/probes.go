package dashboard

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/term"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// Service is a relay or a receiver.
type Service interface {
	Live() error
	Ready() error
}

// withProbes answers them under any host name. The pages check their own.
func (d *Dashboard) withProbes(pages http.Handler) http.Handler {
	if d.config.Service == nil {
		return pages
	}
	mux := http.NewServeMux()
	mux.Handle("/", pages)
	mux.Handle("GET /healthz", d.probe(d.config.Service.Live))
	mux.Handle("GET /readyz", d.probe(d.config.Service.Ready))
	return mux
}

func (d *Dashboard) probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		switch err := check(); {
		case err == nil:
			_, _ = fmt.Fprintln(w, "ok")
		case isLocal(r) || d.hasToken(r):
			// A broker may quote a topic, and people read this with curl.
			http.Error(w, term.Block(err.Error()), http.StatusServiceUnavailable)
		default:
			http.Error(w, term.Block(strings.Join(kindsOf(err), "\n")), http.StatusServiceUnavailable)
		}
	}
}

// isLocal reports whether a request began on this machine. A proxy here gives
// itself away by a header, by the name that it passes on, or as nginx does by HTTP/1.0.
func isLocal(r *http.Request) bool {
	for name := range r.Header {
		if strings.Contains(name, "Forwarded") || slices.Contains([]string{"Via", "X-Real-Ip", "Cf-Connecting-Ip", "X-Envoy-External-Address"}, name) {
			return false
		}
	}
	peer, _ := netip.ParseAddrPort(r.RemoteAddr)
	host, _ := netip.ParseAddr(Hostname(r.Host))
	return peer.Addr().IsLoopback() && r.ProtoAtLeast(1, 1) && (host.IsLoopback() || host.IsUnspecified() || Hostname(r.Host) == "localhost")
}

// hasToken takes the token itself, or an operator's session.
func (d *Dashboard) hasToken(r *http.Request) bool {
	scheme, presented, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return d.operator(r) != ""
	}
	token, err := d.config.Token()
	if err != nil {
		d.config.Log.Error("the dashboard cannot read its token", "error", err)
		return false
	}
	right, _ := d.gate.isToken(r, token, strings.TrimSpace(presented))
	return right
}

var (
	// ownerOf matches how a daemon says whose trouble it is. An outbox is named after its database, so that is left out.
	ownerOf = regexp.MustCompile(`^(?:(destination "(?:[^"\\]|\\.)*": )|outbox "(?:[^"\\]|\\.)*": )`)
	// ownWords matches the lines that quote no server.
	ownWords = regexp.MustCompile(`^(the relay has stopped|(the )?(database|broker): not reached yet|the inbox is full: [a-z ,]+)$`)
	slowStep = regexp.MustCompile(`^(stalled for [\dhms]+ [a-z ]+|the database has not answered for [\dhms]+)$`)
)

// kindsOf has a line for each line of trouble that a service has joined. It begins
// alike, and goes on with fixed words in place of whatever a server or client said.
func kindsOf(err error) (lines []string) {
	// fmt.Errorf can also wrap several, but in one line.
	if joined, ok := err.(interface{ Unwrap() []error }); ok && errors.Join(joined.Unwrap()...).Error() == err.Error() {
		for _, one := range joined.Unwrap() {
			lines = append(lines, kindsOf(one)...)
		}
		return lines
	}
	if owner, inner := ownerOf.FindStringSubmatch(err.Error()), errors.Unwrap(err); owner != nil && inner != nil {
		lines = kindsOf(inner)
		lines[0] = owner[1] + lines[0]
		return lines
	}
	return []string{kindOf(err)}
}

func kindOf(err error) string {
	const more = "; `relay doctor` and the log say more"
	text := err.Error()
	part, _, _ := strings.Cut(text, ": ")
	switch {
	case ownWords.MatchString(text):
		return text
	case slowStep.MatchString(text):
		return text + ": check that server and the network, and restart the relay if /healthz fails"
	case part == "database" || part == "the database":
		return part + ": " + map[health]string{
			unreachable: "it is down or out of reach, or refuses the relay: start it, or correct the address, login or grants",
			notMigrated: "its tables are missing or old: run `relay migrate`",
			locked:      "another transaction has locked its tables: wait for that, or end it",
			halted:      "its schema does not suit this relay: upgrade the relay",
		}[unservedBy(err).Health] + more
	case part == "outbox":
		return "outbox: the relay has halted to keep its guarantees: run the SQL that `relay doctor` gives"
	case errors.Is(err, sinks.ErrBlocked):
		return "broker: it has blocked publishers: free its memory or disk" + more
	case part == "broker":
		return "broker: it is down or out of reach, or refuses the relay: start it, or correct the address or login" + more
	case part == "the broker":
		return "the broker: it cannot be read: start it, or correct the address, the login or what is to be read" + more
	case part == "delivery":
		return "delivery: messages cannot be claimed, published or marked: check the database and the broker" + more
	}
	return "something is failing" + more
}
