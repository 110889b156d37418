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
	Scope Scope // unless zero, the section has only this scope's own variables
}

// Description is what there is to say of a variable.
type Description struct {
	Names                   []string
	Required                bool
	Default, Takes, Meaning string
}

// Describe lists the section's variables.
func (s Section) Describe() (all []Description) {
	for _, f := range fields(s.Group) {
		v := f.base()
		if s.Scope.prefix != "" && v.is("process") {
			continue
		}
		names := []string{s.Scope.Name(v.Name())}
		if _, ok := f.(*Secret); ok {
			names = append(names, names[0]+fileSuffix)
		}
		all = append(all, Description{names, v.required(), v.tag.Get("default"), f.expected(), v.tag.Get("desc")})
	}
	return all
}

// Help lists the variables for a terminal.
func Help(sections ...Section) string {
	var b strings.Builder
	for _, section := range sections {
		for i, v := range section.Describe() {
			if i == 0 {
				fmt.Fprintf(&b, "\n%s:\n", section.Title)
			}
			fmt.Fprintf(&b, "  %s", strings.Join(v.Names, " or "))
			if v.Required {
				b.WriteString(" (required)")
			} else if v.Default != "" {
				fmt.Fprintf(&b, " (default %s)", v.Default)
			}
			fmt.Fprintf(&b, "\n      %s\n      Takes %s.\n", v.Meaning, v.Takes)
		}
	}
	return b.String()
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
		for _, v := range section.Describe() {
			known = append(known, v.Names...)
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
