package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

func TestARepeatedRepairKeepsBothEndsOfItsRange(t *testing.T) {
	at := func(hour int) time.Time { return time.Date(2026, 3, 1, hour, 0, 0, 0, time.UTC) }
	for want, f := range map[string]outboxdb.Filter{
		"--until 2026-03-01T12:00:00Z":                              {},
		"--since 2026-03-01T10:00:00Z --until 2026-03-01T12:00:00Z": {Since: at(10), Until: at(13)},
		"--since 2026-03-01T10:00:00Z --until 2026-03-01T11:00:00Z": {Since: at(10), Until: at(11)},
	} {
		assert.Equal(t, want, sameTimes(f, &admin.Plan{At: at(12)}))
	}
}
