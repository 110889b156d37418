// Package migrations embeds the SQL files that create and upgrade the
// schemas. Each file records its own version, so any tool that applies them in
// name order leaves the same database.
package migrations

import "embed"

// FS holds one folder of files for each schema, such as outbox/0001_outbox.sql.
//
//go:embed */*.sql
var FS embed.FS
