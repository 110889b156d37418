package e2e

import (
	"testing"

	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
