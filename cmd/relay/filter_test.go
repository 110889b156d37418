package main

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestTimesAsPeopleTypeThem(t *testing.T) {
	now := time.Date(2026, 3, 1, 11, 30, 0, 0, time.UTC)
	for _, text := range []string{
		"2h", "2h ago", "-2h", "120m", " '2h'\r", "2026-03-01T09:30:00Z", "2026-03-01t09:30:00.000z", "2026-03-01 09:30",
		"2026-03-01 09:30:00 UTC", "2026-03-01 10:30:00+01", "2026-03-01T15:00:00+05:30", "2026-03-01T04:30-0500",
	} {
		got, err := parseTime(text, now, -1)
		assert.NoError(t, err, text)
		assert.Equal(t, now.Add(-2*time.Hour), got.UTC(), text)
	}
	later, _ := parseTime("1d", now, 1)
	assert.Equal(t, now.AddDate(0, 0, 1), later)
	for _, text := range []string{"", "5", "6M", "yesterday", "03/01/2026", "2026-02-30", "2026-03-01-05", "0001-01-01"} {
		_, err := parseTime(text, now, -1)
		assert.Error(t, err, text)
	}
}

func FuzzATimeFlagNeverLosesItsLimit(f *testing.F) {
	for _, seed := range []string{"2h ago", "106751d", "-106752d", "99999999999w", "2026-03-01 10:30:00+01", "0002-01-01T00:00+14", "now"} {
		f.Add(seed)
	}
	now := time.Date(2026, 3, 1, 11, 30, 0, 0, time.UTC)
	f.Fuzz(func(t *testing.T, text string) {
		got, err := parseTime(text, now, -1)
		if err != nil {
			return
		}
		assert.False(t, got.IsZero(), "a zero time reads as no limit")
		if !strings.Contains(text, "-") {
			assert.False(t, got.After(now), "a duration wrapped around")
		}
	})
}
