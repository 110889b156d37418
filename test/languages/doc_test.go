// Package languages checks that the languages agree. Plain go test checks
// vectors.json in SQL and Go. The build tag "examples" adds runs of the Python,
// TypeScript and Java programs, which examples/Makefile builds first.
package languages
