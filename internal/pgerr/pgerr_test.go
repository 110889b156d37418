package pgerr

import (
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
)

func TestOnlyTheServersOwnDetailIsShown(t *testing.T) {
	for file, shown := range map[string]bool{
		"aclchk.c": true, "plancat.c": true, "plancache.c": true, "planner.c": true,
		"pl_exec.c": false, "plpy_elog.c": false, "plperl.c": false, "pltcl.c": false, "plv8.cc": false,
	} {
		err := Explain(&pgconn.PgError{Code: "0A000", File: file, Detail: "Why.", Hint: "How."})
		assert.Equal(t, shown, strings.HasSuffix(err.Error(), "; detail: Why; hint: How"), file)
	}
}
