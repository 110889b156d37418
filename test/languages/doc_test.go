// Package languages checks that the languages agree. Plain go test checks
// vectors.json in SQL and Go. The build tag "examples" adds runs of the Python,
// TypeScript and Java modules of the first release, which users have copied, on
// today's relay and schema. examples/Makefile builds them first.
package languages
