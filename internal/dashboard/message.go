package dashboard

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

const maxHeaders = 100

type header struct{ Name, Value string }

type messagePage struct {
	admin.Trace
	HeaderList           []header
	HeadersLeftOut       int
	Shown                body
	Tombstone            bool
	CanRetry, CanDiscard bool
}

func (d *Dashboard) message(r *request) (view, error) {
	traces, err := d.config.Admin.Trace(r.Context(), r.FormValue("id"), d.config.Destination)
	if err != nil {
		return view{}, err
	}
	if len(traces) == 0 {
		return problem(http.StatusNotFound, "No such message",
			"Retention may have removed it, or it belongs to another destination. `relay trace` looks in all of them.", nil), nil
	}
	t := traces[0]
	page := messagePage{Trace: t, Shown: showBody(t.Body, t.BodyBytes), Tombstone: t.Body == nil}
	page.HeaderList, page.HeadersLeftOut = listHeaders(t.Headers)
	page.CanRetry = slices.Contains([]string{"dead", "retrying"}, t.Message.Status)
	page.CanDiscard = slices.Contains(outboxdb.Unfinished, t.Message.Status)
	return view{Template: "message", Title: "Message " + t.Message.ID, Data: page}, nil
}

// listHeaders gives strings as they are and other values as JSON.
func listHeaders(object json.RawMessage) (headers []header, leftOut int) {
	var values map[string]json.RawMessage
	if len(object) > 0 && json.Unmarshal(object, &values) != nil {
		return []header{{"(not an object)", string(object)}}, 0
	}
	names := slices.Sorted(maps.Keys(values))
	for _, name := range names[:min(len(names), maxHeaders)] {
		text := string(values[name])
		_ = json.Unmarshal(values[name], &text) // only a string replaces it
		headers = append(headers, header{name, text})
	}
	return headers, len(names) - len(headers)
}
