package nats

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"

	"github.com/nats-io/nats.go"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/ids"
)

// maxSubject leaves room for the rest of a protocol line. Over 4,096 bytes, a server hangs up.
const maxSubject = 3800

// msgOf refuses what the client would alter or the server would obey.
func (s *Sink) msgOf(m *sinks.Message) (*nats.Msg, error) {
	if err := s.checkSubject(m.Topic); err != nil {
		return nil, err
	}
	header := make(nats.Header, len(m.Headers)+5)
	for _, h := range m.Headers {
		// A consumer that forwards its headers passes on the id of another message.
		if !strings.EqualFold(h.Name, nats.MsgIdHdr) {
			header.Set(h.Name, h.Value)
		}
	}
	header.Set(sinks.HeaderID, m.ID)
	if m.HasKey {
		header.Set(sinks.HeaderKey, m.Key)
	}
	if m.Type != "" {
		header.Set("type", m.Type)
	}
	if m.ContentType != "" {
		header.Set("content-type", m.ContentType)
	}
	for name, values := range header {
		if err := checkHeader(name, values[0], len(m.Body) == 0); err != nil {
			return nil, fmt.Errorf("header %.40q: %w", name, err)
		}
	}
	header.Set(nats.MsgIdHdr, ids.Deduplication(m))
	return &nats.Msg{Subject: m.Topic, Header: header, Data: m.Body}, nil
}

// Older servers look for their headers anywhere in the block: they obey one
// inside a value, and miss the id behind a mention of it.
var command = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`Nats-(Msg-Id|[\w-]+:)`) })

func checkHeader(name, value string, bodiless bool) error {
	const reserved = "nats-"
	switch {
	case name == "" || strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' }) || strings.ContainsAny(name, `"(),/:;<=>?@[\]{}`):
		return errors.New(`NATS takes only names in printable ASCII, with no space and none of "(),/:;<=>?@[\]{}`)
	case len(name) >= len(reserved) && strings.EqualFold(name[:len(reserved)], reserved):
		return errors.New("names that start with Nats- are commands to the server")
	case strings.ContainsAny(value, "\r\n") || strings.Trim(value, " \t") != value:
		return errors.New("NATS cannot carry a line break in a value, or white space at its ends")
	case strings.Contains(name, "Nats-") || strings.Contains(value, "Nats-") && command().MatchString(value):
		return errors.New("it has the name of a Nats- header in it, which some servers take for that header")
	case name == "Status" && bodiless:
		return errors.New("on an empty body, NATS clients take it for a notice from the server")
	}
	return nil
}

func (s *Sink) checkSubject(subject string) error {
	first, _, _ := strings.Cut(subject, ".")
	switch {
	case len(subject) > maxSubject:
		return fmt.Errorf("the topic has %d bytes, and a NATS subject may have %d", len(subject), maxSubject)
	case !isLiteral(subject):
		return errors.New("a NATS subject cannot have white space, a control character, an empty part between dots, or the wildcards * and >")
	case first[0] == '$', strings.HasPrefix(first, "_INBOX"), first == "_R_", first == "_GR_", strings.HasPrefix(subject, s.cfg.InboxPrefix+"."):
		return fmt.Errorf("subjects under %.40q are for NATS's own commands and replies", first)
	}
	return nil
}

// isLiteral reports whether text is a subject without wildcards.
func isLiteral(text string) bool {
	for token := range strings.SplitSeq(text, ".") {
		if token == "" || token == "*" || token == ">" {
			return false
		}
	}
	return utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) })
}
