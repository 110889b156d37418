package dashboard

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"unicode/utf8"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

const maxHeaders = 100

type header struct{ Name, Value string }

// content is a message's headers and body, fit for a page.
type content struct {
	HeaderList     []header
	HeadersLeftOut int
	PropertyList   []header
	Shown          body
	Tombstone      bool
}

// showContent takes the first bytes of a body of the given size.
func showContent(headers json.RawMessage, start []byte, size int) content {
	c := content{Shown: showBody(start, size), Tombstone: start == nil}
	c.HeaderList, c.HeadersLeftOut = listHeaders(headers)
	return c
}

type messagePage struct {
	admin.Trace
	content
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
	page := messagePage{Trace: t, content: showContent(t.Headers, t.Body, t.BodyBytes)}
	page.PropertyList, _ = listHeaders(t.Properties)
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

const (
	maxHexBytes = 4 << 10
	// Indenting can square the size of deeply nested JSON.
	maxIndentBytes = 8 << 10
)

// body is the start of a payload, fit for a page.
type body struct {
	Form        string // how Text came from the bytes
	Text        string
	Shown, Size int
}

// showBody takes the first bytes of a payload of the given size.
func showBody(start []byte, size int) body {
	text := start
	// The cut may have split a character.
	for cut := 1; len(start) < size && cut < utf8.UTFMax && cut <= len(start) && !utf8.Valid(text); cut++ {
		text = start[:len(start)-cut]
	}
	if outboxdb.CheckText(string(text)) != nil {
		start = start[:min(len(start), maxHexBytes)]
		return body{Form: "hex", Text: hex.Dump(start), Shown: len(start), Size: size}
	}
	shown := body{Form: "text", Shown: len(text), Size: size}
	var indented bytes.Buffer
	if size <= maxIndentBytes && json.Indent(&indented, text, "", "  ") == nil && indented.Len() <= outboxdb.MaxBody {
		shown.Form, text = "JSON, indented", indented.Bytes()
	}
	shown.Text = term.Block(string(text))
	return shown
}
