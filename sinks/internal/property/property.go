// Package property reads the values of a message's properties. Each error names its property.
package property

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
)

// Reader keeps the first error, so that a sink checks once after reading all that it wants.
type Reader struct {
	Values map[string]json.RawMessage
	Err    error
}

// Fail records that the property is not what it must be. It quotes no value, which may be personal.
func (r *Reader) Fail(name, format string, args ...any) {
	if r.Err == nil {
		r.Err = fmt.Errorf("the property %s %s", name, fmt.Sprintf(format, args...))
	}
}

// scalar returns a string's content or a number's digits, since SQL and drivers
// readily give one for the other. If it is neither, the property fails.
func (r *Reader) scalar(name, want string) (text string, given bool) {
	raw := r.Values[name]
	switch {
	case len(raw) == 0:
		return "", false
	case raw[0] == '-' || raw[0] >= '0' && raw[0] <= '9':
		return string(raw), true
	case json.Unmarshal(raw, &text) != nil:
		r.Fail(name, "must be %s", want)
		return "", false
	}
	return text, true
}

// Text returns a string of up to most bytes, which is empty if none is given.
func (r *Reader) Text(name string, most int) string {
	text, _ := r.scalar(name, "a string")
	if len(text) > most {
		r.Fail(name, "has %d bytes, and the broker allows %d", len(text), most)
	}
	return text
}

// Whole returns a number from 0 to most. It takes 5, 5.0 and "5" alike.
func (r *Reader) Whole(name string, most int64) (n int64, given bool) {
	text, given := r.scalar(name, "a whole number")
	if !given {
		return 0, false
	}
	n, fraction, ok := decimal(text)
	if !ok || n > most || strings.Trim(fraction, "0") != "" {
		r.Fail(name, "must be a whole number from 0 to %d", most)
		return 0, false
	}
	return n, true
}

// decimal splits a number that is not negative. PostgreSQL never prints one with an exponent.
func decimal(text string) (whole int64, fraction string, ok bool) {
	digits, fraction, _ := strings.Cut(strings.TrimSpace(text), ".")
	n, err := strconv.ParseUint(digits, 10, 63)
	return int64(n), fraction, err == nil && strings.Trim(fraction, "0123456789") == ""
}

// Time takes milliseconds since 1970, or a time with its zone as RFC 3339 or PostgreSQL
// writes it. It returns the zero time if none is given.
func (r *Reader) Time(name string) time.Time {
	const want = "milliseconds since 1970, or an RFC 3339 time with its zone, from 1970 to 2261"
	text, given := r.scalar(name, want)
	if !given {
		return time.Time{}
	}
	millis, _, ok := decimal(text)
	for _, layout := range [...]string{time.RFC3339, "2006-01-02T15:04:05Z07", "2006-01-02T15:04:05Z0700"} {
		if ok {
			break
		}
		t, err := time.Parse(layout, strings.Replace(strings.ToUpper(strings.TrimSpace(text)), " ", "T", 1))
		millis, ok = t.UnixMilli(), err == nil
	}
	// Clients count in nanoseconds.
	if !ok || millis < 0 || millis > math.MaxInt64/int64(time.Millisecond) {
		r.Fail(name, "must be %s", want)
		return time.Time{}
	}
	return time.UnixMilli(millis)
}

// Base64 decodes the standard alphabet, with or without padding and the line breaks of PostgreSQL's encode.
func (r *Reader) Base64(name string) (decoded []byte, given bool) {
	const want = "a string of base64"
	if raw := r.Values[name]; len(raw) > 0 && raw[0] != '"' {
		r.Fail(name, "must be %s", want)
		return nil, false
	}
	text, given := r.scalar(name, want)
	decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(text), "=\r\n"))
	if err != nil {
		r.Fail(name, "must be %s: %v", want, err)
	}
	return decoded, given && err == nil
}
