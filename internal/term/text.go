// Package term prints for people at terminals. Whatever came from a message,
// a broker or a database goes through it, and so cannot act as an escape code.
package term

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// Line makes text safe to print on one line. Control characters, invisible
// ones and invalid UTF-8 appear as Go would write them: \n, \x1b, \u202e.
func Line(text string) string { return escape(text, "") }

// Block is like Line, but keeps line feeds and tabs.
func Block(text string) string { return escape(text, "\n\t") }

func escape(text, keep string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		invalid := r == utf8.RuneError && size == 1
		if !invalid && (unicode.IsGraphic(r) || strings.ContainsRune(keep, r)) {
			out.WriteRune(r)
		} else {
			quoted := strconv.Quote(text[:size])
			out.WriteString(quoted[1 : len(quoted)-1])
		}
		text = text[size:]
	}
	return out.String()
}

// Cut is like Line, but ends with an ellipsis rather than pass most characters.
func Cut(text string, most int) string {
	runes := []rune(Line(text))
	if len(runes) <= most {
		return string(runes)
	}
	return string(runes[:most-1]) + "…"
}

var plainWord = regexp.MustCompile(`^[\w@%+:,./-]+$`)

// Word quotes text for a command that the reader may paste into a shell.
func Word(text string) string {
	switch {
	case plainWord.MatchString(text):
		return text
	case Line(text) == text:
		return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
	}
	return "$'" + Line(strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(text)) + "'"
}

// JSON writes a value as one line of JSON. It also escapes the characters that
// JSON allows and a terminal would obey, which leaves the value the same.
func JSON(w io.Writer, value any) error {
	var encoded, out bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	for _, r := range encoded.String() {
		if unicode.IsGraphic(r) || r == '\n' {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&out, `\u%04x`, unit)
		}
	}
	_, err := out.WriteTo(w)
	return err
}
