package dashboard

import (
	"math"
	"time"

	"github.com/dustin/go-humanize"
)

// figure writes a number with about three digits.
func figure(v float64) string {
	switch {
	case v >= 1e6:
		return figure(v/1e6) + "M"
	case v >= 1e4:
		return figure(v/1e3) + "k"
	case v >= 100:
		return humanize.Comma(int64(math.Round(v)))
	case v >= 1:
		return humanize.Ftoa(math.Round(v*10) / 10)
	}
	return humanize.Ftoa(math.Round(v*100) / 100)
}

// span writes a number of seconds in the unit that suits it.
func span(seconds float64) string {
	switch {
	case seconds <= 0:
		return "0 s"
	case seconds < 1:
		return figure(seconds*1000) + " ms"
	case seconds < 10:
		return figure(seconds) + " s"
	case seconds < 120:
		return figure(math.Round(seconds)) + " s"
	case seconds < 2*3600:
		return figure(math.Round(seconds/60)) + " min"
	case seconds < 2*86400:
		return figure(seconds/3600) + " h"
	}
	return figure(seconds/86400) + " days"
}

func ago(t time.Time) string {
	seconds := math.Round(time.Since(t).Seconds())
	switch {
	case seconds < -1:
		return "in " + span(-seconds)
	case seconds < 1:
		return "just now"
	}
	return span(seconds) + " ago"
}

func stamp(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05.000 UTC") }
