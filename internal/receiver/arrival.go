package receiver

import (
	"cmp"
	"database/sql"
	"errors"
	"strconv"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
)

// arrival opens a CloudEvent, and notes why a damaged message is to be parked.
func arrival(m inbox.Message) inboxdb.Arrival {
	m, eventErr := m.OpenEvent()
	id, idErr := inbox.RequireID.Of(m)
	t, timeErr := m.Time()
	a := inboxdb.Arrival{Time: sql.NullTime{Time: t, Valid: !t.IsZero()}, Row: inboxdb.Row{
		MessageID: id, Topic: inboxdb.AsText(m.Topic), Type: inboxdb.AsText(m.Type), ContentType: inboxdb.AsText(m.ContentType),
		Headers: inboxdb.EncodeHeaders(m.Headers), Key: []byte(m.Key), Body: m.Body,
	}}
	if idErr != nil {
		a.Reason, a.Error = "no_id", "the message has no id that is text of 1 to 1024 bytes"
	} else if damage := errors.Join(cmp.Or(m.Verify(), eventErr), timeErr); damage != nil {
		a.Reason, a.Error = "corrupt", inboxdb.ErrorText(damage)
	}
	return a
}

// escaped is an arrival that the database has refused, as for a letter that its
// encoding lacks. The key and the body stay as they are, and all text becomes ASCII.
func escaped(a inboxdb.Arrival, refusal error) inboxdb.Arrival {
	ascii := func(s string) string {
		quoted := strconv.QuoteToASCII(s)
		return quoted[1 : len(quoted)-1]
	}
	headers := map[string]string{}
	for name, value := range inboxdb.DecodeHeaders(a.Headers) {
		headers[ascii(name)] = ascii(value)
	}
	a.MessageID, a.Topic, a.Type, a.ContentType = ascii(a.MessageID), ascii(a.Topic), ascii(a.Type), ascii(a.ContentType)
	a.Headers, a.Time = inboxdb.EncodeHeaders(headers), sql.NullTime{}
	a.Reason, a.Error = "corrupt", "the database refused it as it came, so its text is escaped: "+ascii(inboxdb.ErrorText(refusal))
	return a
}
