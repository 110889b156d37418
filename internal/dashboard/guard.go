package dashboard

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
)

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
