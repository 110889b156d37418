package config

import (
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
	"github.com/xhit/go-str2duration/v2"
)

// Text is any text. Tags: expect, which describes it, and max, in bytes.
type Text struct {
	variable
	Value string
}

func (t *Text) expected() string {
	if most := t.tag.Get("max"); most != "" {
		return fmt.Sprintf("%s of up to %s bytes", t.tag.Get("expect"), most)
	}
	return t.tag.Get("expect")
}

func (t *Text) parse(text string) bool {
	if most, limited := parseInt(t.tag.Get("max")); limited && len(text) > most {
		return false
	}
	// Taken for part of a destination, a comment would idle the relay in silence.
	if strings.Contains(text, " #") || !utf8.ValidString(text) {
		return false
	}
	t.Value = text
	return true
}

// List is texts with commas between them. Tags: expect, which describes them,
// and form, which is "names" if each must pass for a [Text], with its tag max.
type List struct {
	variable
	Value []string
}

func (l *List) expected() string {
	return (&Text{variable: l.variable}).expected() + ", separated by commas"
}

func (l *List) parse(text string) bool {
	if l.tag.Get("form") == "names" {
		names, one := Split(text), Text{variable: l.variable}
		bad := func(name string) bool { return !one.parse(name) || strings.Contains(name, "\r") }
		if len(names) == 0 || strings.Contains(text, " #") || slices.ContainsFunc(names, bad) {
			return false
		}
	}
	l.Value = Split(text)
	return len(l.Value) > 0 || !l.required()
}

// Bool is true or false, by any of their usual names.
type Bool struct {
	variable
	Value bool
}

func (*Bool) expected() string { return "true or false" }

func (b *Bool) parse(text string) (ok bool) {
	b.Value, ok = parseBool(text)
	return ok
}

func parseBool(text string) (value, ok bool) {
	switch strings.ToLower(text) {
	case "true", "t", "yes", "y", "on", "1":
		return true, true
	case "false", "f", "no", "n", "off", "0":
		return false, true
	}
	return false, false
}

// Choice is one of a few lower-case names. Tag: oneof, with commas between
// them, unless the program supplies Options.
type Choice struct {
	variable
	Options []string
	Value   string
}

func (c *Choice) options() []string { return append(Split(c.tag.Get("oneof")), c.Options...) }

func (c *Choice) expected() string { return "one of " + strings.Join(c.options(), ", ") }

func (c *Choice) parse(text string) bool {
	// SCRAM_SHA_256 and WARNING are how other tools spell two of the choices.
	text = strings.NewReplacer("_", "-", "warning", "warn").Replace(strings.ToLower(text))
	if !slices.Contains(c.options(), text) {
		return false
	}
	c.Value = text
	return true
}

// Int is a decimal whole number. Tags: min and max.
type Int struct {
	variable
	Value int
}

func (i *Int) expected() string { return "a whole number" + i.bounds() }

func (i *Int) parse(text string) (ok bool) {
	i.Value, ok = parseBounded(&i.variable, text, parseInt)
	return ok
}

var groupedDigits = regexp.MustCompile(`^\d{1,3}([,_]\d{3})+$`)

func ungroup(text string) string {
	if groupedDigits.MatchString(text) {
		return strings.NewReplacer(",", "", "_", "").Replace(text)
	}
	return text
}

func parseInt(text string) (int, bool) {
	n, err := strconv.Atoi(ungroup(text))
	return n, err == nil
}

// Size is a number of bytes. Tags: min and max.
type Size struct {
	variable
	Value int
}

func (s *Size) expected() string { return "a size" + s.bounds() }

func (s *Size) parse(text string) (ok bool) {
	s.Value, ok = parseBounded(&s.variable, text, parseSize)
	return ok
}

func parseSize(text string) (int, bool) {
	text = ungroup(text)
	n, err := humanize.ParseBytes(text)
	// ParseBytes drops commas, and would read 1,5MB as 15MB.
	return int(n), err == nil && n < 1<<31 && !strings.Contains(text, ",")
}

// Duration is a length of time. Tags: min, max, and words, which lists names
// that may stand in place of one and then set Word.
type Duration struct {
	variable
	Value time.Duration
	Word  string
}

func (d *Duration) expected() string {
	words := append([]string{"a duration" + d.bounds()}, Split(d.tag.Get("words"))...)
	return strings.Join(words, ", or ")
}

func (d *Duration) parse(text string) (ok bool) {
	if word := strings.ToLower(text); slices.Contains(Split(d.tag.Get("words")), word) {
		d.Word = word
		return true
	}
	d.Value, ok = parseBounded(&d.variable, text, parseDuration)
	return ok
}

var shortUnits = strings.NewReplacer(" ", "",
	"weeks", "w", "week", "w", "days", "d", "day", "d", "hours", "h", "hour", "h",
	"minutes", "m", "minute", "m", "mins", "m", "min", "m",
	"seconds", "s", "second", "s", "secs", "s", "sec", "s")

func parseDuration(text string) (time.Duration, bool) {
	d, err := str2duration.ParseDuration(shortUnits.Replace(strings.ToLower(text)))
	// 6M may mean months, and reading minutes would delete rows far too soon.
	return d, err == nil && !strings.HasSuffix(text, "M")
}

func (v *variable) bounds() string {
	return fmt.Sprintf(" from %s to %s", v.tag.Get("min"), v.tag.Get("max"))
}

func parseBounded[T int | time.Duration](v *variable, text string, parse func(string) (T, bool)) (T, bool) {
	least, _ := parse(v.tag.Get("min"))
	most, _ := parse(v.tag.Get("max"))
	if value, ok := parse(text); ok && least <= value && value <= most {
		return value, true
	}
	return 0, false
}

// Address is where to listen. Value is empty for "off". A bare port is on loopback.
type Address struct {
	variable
	Value string
}

func (*Address) expected() string { return "host:port, or off" }

func (a *Address) parse(text string) bool {
	if isPort(text) {
		text = "127.0.0.1:" + text
	}
	if on, isBool := parseBool(text); isBool {
		return !on
	}
	if _, port, err := net.SplitHostPort(text); err != nil || !isPort(port) || strings.Contains(text, "@") {
		return false
	}
	a.Value = text
	return true
}

func isPort(text string) bool {
	_, err := strconv.ParseUint(text, 10, 16)
	return err == nil
}
