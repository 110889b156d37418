package webhook

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

const (
	hidden = "***"
	// Shorter parts of a secret would match most words.
	shortestPart = 4
	longestQuote = 200 // characters
)

var word = regexp.MustCompile(`[\pL\pN]+`)

// censor makes an endpoint's words fit for a log. Error pages often repeat
// the request, escaped or cut short, so it also looks for parts of secrets.
type censor struct {
	whole *strings.Replacer
	parts []string // in lower case
}

func newCensor(secrets []string) (c censor) {
	slices.SortFunc(secrets, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, secret := range secrets {
		if len(secret) > 1 {
			pairs = append(pairs, secret, hidden)
		}
		c.parts = append(c.parts, word.FindAllString(strings.ToLower(secret), -1)...)
	}
	c.whole = strings.NewReplacer(pairs...)
	c.parts = slices.DeleteFunc(c.parts, func(part string) bool { return len(part) < shortestPart })
	return c
}

// quote returns the start of the text as one printable line without secrets.
func (c censor) quote(text string) string {
	text = word.ReplaceAllStringFunc(c.whole.Replace(text), func(w string) string {
		lower := strings.ToLower(w)
		if len(w) >= shortestPart && slices.ContainsFunc(c.parts, func(part string) bool {
			return strings.Contains(lower, part) || strings.Contains(part, lower)
		}) {
			return hidden
		}
		return w
	})
	line := []rune(strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }), " "))
	if len(line) > longestQuote {
		return string(line[:longestQuote]) + "..."
	}
	return string(line)
}
