// Package compat holds the checkout to the promises of the last release, which
// it builds from the git history. Run it with `make test-compat`.
//
// What the release has is read from the release itself. Each check also runs
// against a damaged copy of the release or of its data, to show that it can fail.
package compat
