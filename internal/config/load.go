// Package config reads settings from the environment and describes them.
//
// A group of settings is a struct whose fields have this package's types, such
// as [Int] and [Secret], or embed a group. Their tags are the one source for
// parsing, --help and the docs: envconfig (the full name), desc, default, needed,
// scope (see [Scope]), and the tags that each type names.
//
// Left to itself, envconfig stops at the first mistake, prints the value in
// its error, and takes an empty value for a set one. So these types only keep
// the text that it hands them, and Load parses that afterwards. Its own
// required tag would stop it too, and knows nothing of NAME_FILE: use needed.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"strings"

	"github.com/kelseyhightower/envconfig"
)

// Load fills the groups, which are pointers to structs, and reports all their
// mistakes together, one a line. A group may have a method Check() error for
// rules between its variables; a variable that failed has its zero Value there.
func Load(groups ...any) error { return Scope{}.Load(groups...) }

// Load is the function [Load], with the scope's own variables ahead of the plain ones.
func (s Scope) Load(groups ...any) error {
	var problems []error
	for _, group := range groups {
		if err := envconfig.Process("", group); err != nil {
			return err
		}
		s.choose(fields(group))
		for _, f := range fields(group) {
			problems = append(problems, load(f))
		}
		if checker, ok := group.(interface{ Check() error }); ok {
			problems = append(problems, checker.Check())
		}
	}
	return errors.Join(problems...)
}

// field is what every type of variable has.
type field interface {
	base() *variable
	// expected describes a good value, to follow the word "expected".
	expected() string
	// parse sets the Value, if the text is good. The text is never empty.
	parse(text string) bool
}

func load(f field) error {
	v := f.base()
	v.text = cmp.Or(v.text, v.tag.Get("default"))
	if secret, ok := f.(*Secret); ok {
		if err := secret.load(); err != nil {
			return err
		}
	}
	switch {
	case !v.IsSet() && v.required() && v.unsetToo != "":
		return fmt.Errorf("%s is not set, nor is %s: expected %s", v.unsetToo, v.Name(), f.expected())
	case !v.IsSet() && v.required():
		return fmt.Errorf("%s is not set: expected %s", v.Name(), f.expected())
	case v.text == "" || f.parse(v.text):
		return nil
	case strings.Contains(v.text, "@"): // perhaps a URL with a password, in the wrong variable
		return fmt.Errorf("%s is not valid: expected %s", v.Name(), f.expected())
	default:
		return fmt.Errorf("%s is %.100q: expected %s", v.Name(), v.text, f.expected())
	}
}

func fields(group any) []field {
	var all []field
	for declared, value := range reflect.ValueOf(group).Elem().Fields() {
		if declared.Anonymous {
			all = append(all, fields(value.Addr().Interface())...)
			continue
		}
		f := value.Addr().Interface().(field)
		f.base().tag = declared.Tag
		all = append(all, f)
	}
	return all
}

type variable struct {
	tag  reflect.StructTag
	text string
	file string // a Secret's NAME_FILE

	own      string // its name in a Scope, if it is read from there
	unsetToo string // that name, if neither form is set
}

// Decode implements envconfig.Decoder.
func (v *variable) Decode(text string) error {
	v.text = Clean(text)
	return nil
}

// Name returns the name that the variable is read from.
func (v *variable) Name() string { return cmp.Or(v.own, v.plainName()) }

// IsSet reports whether the variable has a value or a default, good or bad.
func (v *variable) IsSet() bool { return v.text != "" || v.file != "" }

func (v *variable) base() *variable { return v }

func (v *variable) required() bool { return v.tag.Get("needed") == "true" }

// Clean drops what env files leave around a value: spaces, a carriage return,
// and the pair of quotes that docker --env-file passes on.
func Clean(text string) string {
	text = strings.TrimSpace(text)
	if len(text) >= 2 && (text[0] == '"' || text[0] == '\'') {
		if inner, closed := strings.CutSuffix(text[1:], text[:1]); closed && !strings.Contains(inner, text[:1]) {
			return strings.TrimSpace(inner)
		}
	}
	return text
}

// Split cuts a list at commas and line ends, and leaves out empty items.
func Split(text string) []string {
	var items []string
	for item := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == '\n' }) {
		if item = Clean(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}
