package testenv

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
)

var chromiumProgram = program{name: "chromium", apt: "chromium"}

// Chromium returns the path of the browser, which it installs if PATH has none.
func Chromium(t testing.TB) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), installPatience)
	defer cancel()
	require.NoError(t, installPrograms(ctx, chromiumProgram))
	return chromiumProgram.find()
}
