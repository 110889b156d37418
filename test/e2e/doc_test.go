// Package e2e tests the relay command against real Postgres, RabbitMQ and
// Kafka. Each test ends with an audit of what the broker holds.
//
// The package has one server of each kind. Tests that stop or block one do not
// call t.Parallel, so they are over before the others begin.
package e2e
