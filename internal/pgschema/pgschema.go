// Package pgschema holds what follows from the name of an outbox's schema: how
// SQL spells it, and its advisory locks and channel.
package pgschema

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Default is the schema that the project's SQL is written for.
const Default = "outbox"

// Check refuses a name that an outbox's schema cannot have.
func Check(schema string) error {
	switch {
	case schema == "" || len(schema) > 63 || !utf8.ValidString(schema) || strings.ContainsFunc(schema, unicode.IsControl):
		return fmt.Errorf("%.80q is not a schema's name: expected 1 to 63 bytes of UTF-8, with no control character", schema)
	case schema == "inbox" || schema == "information_schema" || strings.HasPrefix(schema, "pg_"):
		return fmt.Errorf("the schema %q is reserved: give the outbox one of its own", schema)
	}
	return nil
}

// LockSpace is the first half of the keys of an outbox's advisory locks. The
// seven numbers after it are the outbox's too.
func LockSpace(schema string) int32 {
	if schema == Default {
		return 1869968482 // spells "outb"
	}
	digest := sha256.Sum256([]byte(schema))
	return int32(binary.BigEndian.Uint32(digest[:]) >> 4 << 3)
}

// Channel is where an outbox's writers and operators notify.
func Channel(schema string) string {
	if schema == Default {
		return Default
	}
	return fmt.Sprint("outbox_", LockSpace(schema))
}

// special matches what could mean something to a string or a dollar quote around
// the name, to format(), to a template or to a driver that looks for placeholders.
var special = regexp.MustCompile(`[^\w .\x{a0}-\x{10ffff}-]`)

func escape(text, prefix string) string {
	return special.ReplaceAllStringFunc(text, func(char string) string { return fmt.Sprintf("%s%04x", prefix, []rune(char)[0]) })
}

// Identifier spells a name so that it is safe anywhere in a statement or a function's body.
func Identifier(name string) string {
	if special.MatchString(name) {
		return `U&"` + escape(name, `\`) + `"`
	}
	return `"` + name + `"`
}

// Literal is Identifier for a string.
func Literal(text string) string {
	if special.MatchString(text) {
		return `E'` + escape(text, `\u`) + `'`
	}
	return `'` + text + `'`
}

// Binder returns a function that turns a statement on the default schema into
// one on this schema. It also replaces further pairs of old and new text.
func Binder(schema string, pairs ...string) func(sql string) string {
	if schema == Default {
		return func(sql string) string { return sql }
	}
	opening := strings.TrimSuffix(RegName(schema), "'")
	return strings.NewReplacer(append([]string{"'outbox.", opening + ".", "outbox.", Identifier(schema) + "."}, pairs...)...).Replace
}

// RegName is a literal that regnamespace reads as the schema. That knows no U&.
func RegName(schema string) string {
	if special.MatchString(schema) {
		return Literal(`"` + strings.ReplaceAll(schema, `"`, `""`) + `"`)
	}
	return `'"` + schema + `"'`
}
