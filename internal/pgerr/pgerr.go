// Package pgerr makes Postgres's errors say as much as is safe to log.
package pgerr

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

// The classes of SQLSTATE that are about connections, objects, rights, locks and
// resources. Those about data, such as 22 and 23, quote rows in their detail.
var rowless = []string{"08", "0A", "25", "28", "2B", "3D", "3F", "40", "42", "53", "55", "57", "58"}

// Explain adds the server's detail and hint, which pgx leaves out and which are
// often the only cause and remedy given, unless they could hold a row's data.
func Explain(err error) error {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	// Someone's trigger can say anything under any code. The server's own C files raise the rest.
	if !ok || ofProceduralLanguage(pgErr.File) || !slices.Contains(rowless, pgErr.Code[:min(2, len(pgErr.Code))]) {
		return err
	}
	if pgErr.Detail != "" {
		err = fmt.Errorf("%w; detail: %s", err, oneLine(pgErr.Detail))
	}
	if pgErr.Hint != "" {
		err = fmt.Errorf("%w; hint: %s", err, oneLine(pgErr.Hint))
	}
	return err
}

// ofProceduralLanguage holds for source files such as pl_exec.c and plperl.c.
// The server's own that start alike are the planner's, such as plancat.c.
func ofProceduralLanguage(file string) bool {
	return strings.HasPrefix(file, "pl") && !strings.HasPrefix(file, "pla")
}

func oneLine(text string) string {
	return strings.ReplaceAll(strings.TrimSuffix(text, "."), "\n", "; ")
}
