package config

import (
	"cmp"
	"os"
	"regexp"
	"slices"
	"strings"
)

// Scope gives one destination variables of its own: RELAY_TO_AUDIT_SINK takes
// the place of RELAY_SINK. The zero Scope has only the plain ones.
//
// A variable's scope tag lists its exceptions:
//   - process: it has only the plain form.
//   - own: the plain form does not stand in for it.
//   - login: nor does it here, once an address of the group is the scope's own,
//     since that would hand one broker's password to another.
//   - address: see login.
type Scope struct {
	prefix string
	// Sole says that the plain variables were written for this destination alone.
	Sole bool
}

var notInVariable = regexp.MustCompile(`[^A-Z0-9]`)

// To returns a destination's scope.
func To(destination string) Scope {
	return Scope{prefix: "RELAY_TO_" + notInVariable.ReplaceAllString(strings.ToUpper(destination), "_") + "_"}
}

// Name returns the scope's own form of a plain name.
func (s Scope) Name(plain string) string {
	if s.prefix == "" {
		return plain
	}
	return s.prefix + strings.TrimPrefix(plain, "RELAY_")
}

// Given reports whether the environment has a value for a name, whatever its default.
func Given(name string) bool { return Clean(os.Getenv(name)) != "" }

// IsOwn reports whether the variable is read from a destination's own name.
func (v *variable) IsOwn() bool { return v.own != "" }

func (v *variable) plainName() string { return v.tag.Get("envconfig") }

func (v *variable) is(exception string) bool {
	return slices.Contains(Split(v.tag.Get("scope")), exception)
}

// given reports whether the field has a value under a name, or under its _FILE form.
func given(f field, name string) bool {
	_, secret := f.(*Secret)
	return Given(name) || secret && Given(name+fileSuffix)
}

// choose points each of a group's variables at the name that it is read from.
func (s Scope) choose(group []field) {
	if s.prefix == "" {
		return
	}
	ownAddress := slices.ContainsFunc(group, func(f field) bool {
		return f.base().is("address") && given(f, s.Name(f.base().plainName()))
	})
	for _, f := range group {
		v := f.base()
		own := s.Name(v.plainName())
		switch {
		case v.is("process"):
		case given(f, own), v.is("own") && !s.Sole, v.is("login") && ownAddress:
			v.own, v.text = own, Clean(os.Getenv(own))
		case !s.Sole && !given(f, v.plainName()):
			v.unsetToo = own
		}
	}
}

// Sources returns a pattern such as RELAY_KAFKA_* in the forms that a loaded group was read from.
func Sources(group any, pattern string) string {
	var plain bool
	var own string
	for _, f := range fields(group) {
		if v := f.base(); v.own != "" && given(f, v.own) {
			own = Scope{prefix: strings.TrimSuffix(v.own, strings.TrimPrefix(v.plainName(), "RELAY_"))}.Name(pattern)
		} else if given(f, v.Name()) {
			plain = true
		}
	}
	if own != "" && plain {
		return own + " and " + pattern
	}
	return cmp.Or(own, pattern)
}
