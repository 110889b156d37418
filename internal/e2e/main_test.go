package e2e

import (
	"testing"

	"github.com/outboxrelay/outbox-relay/internal/e2e/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }
