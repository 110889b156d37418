package servicebus

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/ids"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

const (
	maxProperty   = 32 << 10
	maxProperties = 64 << 10
	// alwaysFits is a body that every tier takes, with any properties.
	alwaysFits = 128 << 10
)

var (
	entityName    = regexp.MustCompile(`^[[:alnum:]]([\w./-]{0,258}[[:alnum:]])?$`)
	errEntityName = errors.New("a queue's or topic's name has up to 260 letters, digits and . - _ /, with a letter or digit at each end")
	errUnfit      = errors.New("the message does not fit Service Bus")
)

// messageOf leaves the body's size to the client, which checks it against the
// limit that the entity announces.
func messageOf(m *sinks.Message, withTopic bool) (*azservicebus.Message, error) {
	properties := map[string]any{}
	if m.HasKey {
		properties[sinks.HeaderKey] = m.Key
	}
	if withTopic {
		properties[sinks.HeaderTopic] = m.Topic
	}
	for _, h := range m.Headers {
		properties[h.Name] = h.Value
	}
	// The message id changes with each replay, so the id is a property too.
	properties[sinks.HeaderID] = m.ID
	total := len(m.Type) + len(m.ContentType)
	for name, value := range properties {
		size := len(name) + len(value.(string))
		if total += size; size > maxProperty || total > maxProperties {
			return nil, fmt.Errorf("%w: a header may have %d bytes, and all together %d", errUnfit, maxProperty, maxProperties)
		}
	}
	if strings.ContainsFunc(m.ContentType, func(r rune) bool { return r > unicode.MaxASCII }) {
		return nil, fmt.Errorf("%w: the content type must be ASCII", errUnfit)
	}
	message := &azservicebus.Message{
		MessageID: new(ids.Deduplication(m)), SessionID: new(ids.Group(m)), Body: m.Body, ApplicationProperties: properties,
	}
	if m.Type != "" {
		message.Subject = &m.Type
	}
	if m.ContentType != "" {
		message.ContentType = &m.ContentType
	}
	return message, nil
}

func (s *Sink) resultOf(entity string, m *sinks.Message, err error) sinks.Result {
	if err == nil {
		return sinks.Result{Outcome: sinks.Confirmed}
	}
	result := sinks.Result{Err: fmt.Errorf("entity %.100q: %w", entity, err)}
	// A detach fails every message in flight, whichever caused it.
	_, detached := errors.AsType[*amqp.LinkError](err)
	switch c := condition(err); {
	case errors.Is(err, azservicebus.ErrMessageTooLarge) && len(m.Body) <= alwaysFits:
		// The SDK gives this error for another message's detach too.
		result.Outcome = sinks.PushedBack
	case errors.Is(err, errUnfit), errors.Is(err, azservicebus.ErrMessageTooLarge):
		result.Outcome = sinks.Invalid
	case c == "com.microsoft:server-busy", c == amqp.ErrCondResourceLimitExceeded:
		result.Outcome = sinks.PushedBack
	case !detached && (c == amqp.ErrCondNotAllowed || strings.HasPrefix(string(c), "com.microsoft:argument-")):
		result.Outcome = sinks.Refused
	case !detached && c != "" && !slices.Contains(notOfMessage, c):
		return refusal.Unlisted(result.Err)
	case s.cfg.Entity != "":
		// The only entity's trouble is an outage, and no message's fault.
	case missing(err), errors.Is(err, errEntityName), c == "com.microsoft:entity-disabled":
		return refusal.OfRoute(result.Err)
	case denied(err):
		// A wrong key looks the same as no permission, and must cost no attempt.
		result.Outcome = sinks.PushedBack
	}
	return result
}

// notOfMessage are the conditions of the service, the connection, the login and the entity.
var notOfMessage = []amqp.ErrCond{
	amqp.ErrCondInternalError, "com.microsoft:timeout", "com.microsoft:operation-cancelled",
	amqp.ErrCondConnectionForced, amqp.ErrCondDetachForced, amqp.ErrCondTransferLimitExceeded,
	amqp.ErrCondUnauthorizedAccess, amqp.ErrCondNotFound, "com.microsoft:entity-disabled",
}

var conditionText = regexp.MustCompile(`Condition: ([^,]+),`)

func condition(err error) amqp.ErrCond {
	if err == nil {
		return ""
	}
	if e, ok := errors.AsType[*amqp.Error](err); ok && e != nil {
		return e.Condition
	}
	// The SDK hides the conditions that it does not know, except in the text.
	if match := conditionText.FindStringSubmatch(err.Error()); match != nil {
		return amqp.ErrCond(match[1])
	}
	return ""
}

func hasCode(err error, code azservicebus.Code) bool {
	e, ok := errors.AsType[*azservicebus.Error](err)
	return ok && e.Code == code
}

func denied(err error) bool { return hasCode(err, azservicebus.CodeUnauthorizedAccess) }

func missing(err error) bool {
	return hasCode(err, azservicebus.CodeNotFound) || condition(err) == amqp.ErrCondNotFound
}
