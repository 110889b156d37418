// Package workers kills a worker of each framework in the middle of its handler,
// and counts the effects. It needs the build tag "examples", and the programs
// that make test-examples builds first.
package workers
