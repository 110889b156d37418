// Package pgschema holds what follows from the name of an outbox's schema: how
// SQL spells it, and its advisory locks and channel.
package pgschema

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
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

// Binder returns a function that turns a statement on the default schema into one on this schema.
func Binder(schema string) func(sql string) string {
	if schema == Default {
		return func(sql string) string { return sql }
	}
	name := pgx.Identifier{schema}.Sanitize()
	inLiteral := "'" + strings.ReplaceAll(name, "'", "''")
	return strings.NewReplacer("'outbox.", inLiteral+".", "outbox.", name+".").Replace
}
