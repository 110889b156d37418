package admin

import (
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

const erasedText = "[erased]"

// scrubber takes the keys of erased messages out of what operators wrote.
type scrubber struct {
	keys   map[string]bool
	folded []string // the keys in lower case, the longest first
}

func newScrubber(keys map[string]bool) *scrubber {
	s := &scrubber{keys: keys}
	for key := range keys {
		if key != "" && utf8.ValidString(key) {
			s.folded = append(s.folded, strings.ToLower(key))
		}
	}
	slices.SortFunc(s.folded, func(a, b string) int { return len(b) - len(a) })
	return s
}

// text replaces each key, in any case, unless it is part of a longer word: user-4 is not in user-42.
func (s *scrubber) text(text string, shortKeysToo bool) string {
	lower := strings.ToLower(text)
	for _, key := range s.folded {
		if !strings.Contains(lower, key) || !shortKeysToo && isShort(key) {
			continue
		}
		var out strings.Builder
		end := 0
		for _, at := range regexp.MustCompile(`(?i)`+regexp.QuoteMeta(key)).FindAllStringIndex(text, -1) {
			if !withinWord(text, at[0]) && !withinWord(text, at[1]) {
				out.WriteString(text[end:at[0]] + erasedText)
				end = at[1]
			}
		}
		text = out.String() + text[end:]
	}
	return text
}

// isShort reports whether a key turns up in texts by chance. In a script without case, two characters can be a whole name.
func isShort(key string) bool {
	return utf8.RuneCountInString(key) < 4 && !strings.ContainsFunc(key, func(r rune) bool { return unicode.Is(unicode.Lo, r) })
}

// withinWord is for scripts that put spaces between words, which those with upper and lower case do.
func withinWord(text string, at int) bool {
	before, _ := utf8.DecodeLastRuneInString(text[:at])
	after, _ := utf8.DecodeRuneInString(text[at:])
	inWord := func(r rune) bool { return unicode.In(r, unicode.Upper, unicode.Lower, unicode.Digit) }
	return inWord(before) && inWord(after)
}

// operator is what may go on record of who erases, and why.
func (s *scrubber) operator(by outboxdb.Operator) outboxdb.Operator {
	by.Name, by.Reason = s.text(by.Name, true), s.text(by.Reason, true)
	return by
}

// note reports whether it had to change anything. An action that chose the key, or changed
// only erased messages, loses all of its free text, which may describe the person in other words.
// erased is how many of the erased messages the action has changed.
func (s *scrubber) note(n *outboxdb.Note, erased int64) (changed bool) {
	selection, _ := n.Selection.(map[string]any)
	key, byKey := selection["key"].(string)
	theirs := erased > 0 && erased == n.Messages || byKey && s.keys[key]
	clean := func(text string, whole bool) string {
		cleaned := s.text(text, theirs || erased > 0)
		if whole && text != "" || text == erasedText {
			cleaned = erasedText
		}
		changed = changed || cleaned != text
		return cleaned
	}
	for name, whole := range map[string]bool{"key": true, "reason": theirs, "error": theirs, "topic": false} {
		if text, set := selection[name].(string); set && (name != "key" || theirs) {
			selection[name] = clean(text, whole)
		}
	}
	if changed {
		delete(selection, "ticket") // a digest of the others
	}
	n.Reason = clean(n.Reason, theirs)
	return changed
}
