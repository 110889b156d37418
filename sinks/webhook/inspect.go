package webhook

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// shortestKey is the least that Standard Webhooks asks for, in bytes.
const shortestKey = 24

// Inspect connects, and checks the secrets and the topics' names. It sends no
// request, since an endpoint may take any for a message.
func (s *Sink) Inspect(ctx context.Context, routes []sinks.Route) []sinks.Finding {
	var findings []sinks.Finding
	add := func(severity sinks.Severity, check, detail, fix string) {
		findings = append(findings, sinks.Finding{Severity: severity, Check: check, Detail: detail, Fix: fix})
	}
	err := cmp.Or(s.refresh(), s.connect(ctx))
	t := s.target.Load()
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		add(sinks.Failure, "endpoint", err.Error(), "Correct the endpoint's certificate, or name its authority in RELAY_WEBHOOK_TLS_CA_FILE.")
	} else if err != nil {
		add(sinks.Failure, "endpoint", err.Error(), "Start the endpoint, or correct RELAY_WEBHOOK_URL.")
	} else {
		add(sinks.Fine, "endpoint", fmt.Sprintf("%s://%s takes connections; a wrong path or secret shows only once a relay sends", t.url.Scheme, t.address), "")
	}
	if host := strings.ToLower(t.url.Hostname()); t.url.Scheme == "http" && host != "localhost" && !net.ParseIP(host).IsLoopback() {
		add(sinks.Warning, "encryption", "messages cross the network unencrypted", "Use an https:// URL.")
	}
	if i := slices.IndexFunc(t.keys, func(key []byte) bool { return len(key) < shortestKey }); i >= 0 {
		add(sinks.Warning, "secret", fmt.Sprintf("secret %d has under %d bytes", i+1, shortestKey),
			"Make a new one with `echo whsec_$(openssl rand -base64 32)`.")
	}
	for _, r := range routes {
		if !httpguts.ValidHeaderFieldValue(r.Topic) {
			add(sinks.Failure, "topic", fmt.Sprintf("%.80q has a control character", r.Topic), "Rename it in the writer, and discard the rows that have it.")
		}
	}
	return findings
}
