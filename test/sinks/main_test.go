//go:build faults

// Package sinks runs the relay binary on the sinks beyond RabbitMQ and Kafka.
// It stands apart so that the other tests need not compile their clients.
package sinks

import (
	"testing"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }
