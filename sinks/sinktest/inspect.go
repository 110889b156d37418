package sinktest

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// Finds inspects the routes and requires one finding for each pattern, in
// order. A pattern is a regular expression for "severity check: detail; fix".
func Finds(t require.TestingT, inspector sinks.Inspector, routes []sinks.Route, patterns ...string) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	var lines []string
	for _, f := range inspector.Inspect(ctx, routes) {
		require.Equal(t, f.Severity == sinks.Fine, f.Fix == "", "a fix goes with each problem: %+v", f)
		lines = append(lines, fmt.Sprintf("%s %s: %s; %s", f.Severity, f.Check, f.Detail, f.Fix))
	}
	require.Equal(t, len(patterns), len(lines), strings.Join(lines, "\n"))
	for i, pattern := range patterns {
		require.Regexp(t, pattern, lines[i])
	}
}
