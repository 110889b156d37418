package config

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// Section is a group of settings under a heading.
type Section struct {
	Title string
	Group any
}

// Help lists the variables for a terminal.
func Help(sections ...Section) string {
	var b strings.Builder
	for _, section := range withVariables(sections) {
		fmt.Fprintf(&b, "\n%s:\n", section.Title)
		for _, f := range fields(section.Group) {
			v := f.base()
			fmt.Fprintf(&b, "  %s", strings.Join(names(f), " or "))
			if v.required() {
				b.WriteString(" (required)")
			} else if fallback := v.tag.Get("default"); fallback != "" {
				fmt.Fprintf(&b, " (default %s)", fallback)
			}
			fmt.Fprintf(&b, "\n      %s\n      Takes %s.\n", v.tag.Get("desc"), f.expected())
		}
	}
	return b.String()
}

// Markdown lists the variables as tables for the docs.
func Markdown(sections ...Section) string {
	var b strings.Builder
	for _, section := range withVariables(sections) {
		fmt.Fprintf(&b, "\n### %s\n\n| Variable | Default | Takes | Meaning |\n|---|---|---|---|\n", section.Title)
		for _, f := range fields(section.Group) {
			v := f.base()
			fallback := v.tag.Get("default")
			if v.required() {
				fallback = "required"
			} else if fallback != "" {
				fallback = "`" + fallback + "`"
			}
			fmt.Fprintf(&b, "| `%s` | %s | %s | %s |\n",
				strings.Join(names(f), "`, `"), fallback, f.expected(), v.tag.Get("desc"))
		}
	}
	return b.String()
}

func withVariables(sections []Section) []Section {
	return slices.DeleteFunc(slices.Clone(sections), func(s Section) bool { return len(fields(s.Group)) == 0 })
}

func names(f field) []string {
	name := f.base().Name()
	if _, ok := f.(*Secret); ok {
		return []string{name, name + fileSuffix}
	}
	return []string{name}
}

// Stranger is a RELAY_ variable that means nothing, and the real name most like it.
type Stranger struct {
	Name, Nearest string
}

// Kubernetes sets these for every Service whose name starts with "relay".
var serviceLink = regexp.MustCompile(`^\w+_(SERVICE_HOST=|SERVICE_PORT(_\w+)?=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)`)

// Strangers returns the environment's RELAY_ variables that no section has.
func Strangers(sections ...Section) []Stranger {
	var known []string
	for _, section := range sections {
		for _, f := range fields(section.Group) {
			known = append(known, names(f)...)
		}
	}
	var strangers []Stranger
	for _, entry := range slices.Sorted(slices.Values(os.Environ())) {
		name, _, _ := strings.Cut(entry, "=")
		upper := strings.ToUpper(name)
		if !strings.HasPrefix(upper, "RELAY_") || slices.Contains(known, name) || serviceLink.MatchString(entry) {
			continue
		}
		nearest := slices.MinFunc(known, func(a, b string) int { return distance(upper, a) - distance(upper, b) })
		strangers = append(strangers, Stranger{Name: name, Nearest: nearest})
	}
	return strangers
}

// distance forgives half of the letters that were left out, so that
// RELAY_DB_URL is nearer to RELAY_DATABASE_URL than to any short name.
func distance(typed, known string) int {
	return 2*levenshtein.ComputeDistance(typed, known) - max(0, len(known)-len(typed))
}
