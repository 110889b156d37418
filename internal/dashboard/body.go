package dashboard

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"unicode/utf8"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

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
