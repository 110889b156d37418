// Package pasted reads ids and keys as they come out of chats, tickets, documents and logs.
package pasted

import (
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/google/uuid"
	"golang.org/x/text/unicode/norm"
)

const (
	// mostForms bounds the look-ups that one text can cause.
	mostForms = 16
	// LeastStart is the shortest start of an id that is looked for.
	LeastStart = 4
)

// plain drops what cannot be seen, and undoes what editors and keyboards do to ASCII.
func plain(text string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case unicode.IsSpace(r):
			return ' '
		case invisible(r):
			return -1
		case unicode.Is(unicode.Dash, r):
			return '-'
		case strings.ContainsRune("‘’‚‛", r):
			return '\''
		case strings.ContainsRune("“”„‟", r):
			return '"'
		case '！' <= r && r <= '～':
			return r - '！' + '!'
		}
		return r
	}, text)
}

func invisible(r rune) bool { return unicode.In(r, unicode.Cf, unicode.Variation_Selector) }
func blank(r rune) bool     { return unicode.IsSpace(r) || invisible(r) }
func quote(r rune) bool {
	return unicode.Is(unicode.Quotation_Mark, r) || strings.ContainsRune("`´*", r)
}
func opens(r rune) bool  { return quote(r) || unicode.Is(unicode.Ps, r) || r == '<' }
func closes(r rune) bool { return quote(r) || unicode.Is(unicode.Pe, r) || r == '>' }
func stop(r rune) bool   { return unicode.Is(unicode.Terminal_Punctuation, r) || r == '…' }

const name = `((message|event|outbox)[-_. ]?)?(id|key|uuid)`

// label is what a log or a ticket puts before a value.
var label = regexp.MustCompile(`(?i)^(urn:uuid:|(` + name + `|\\?"` + name + `\\?") *[=:])`)

// peel takes one layer off a text, or nothing.
func peel(text string) string {
	first, head := utf8.DecodeRuneInString(text)
	last, tail := utf8.DecodeLastRuneInString(text)
	switch named := label.FindString(text); {
	case blank(first) || blank(last):
		return strings.TrimFunc(text, blank)
	case named != "":
		return text[len(named):]
	case stop(last):
		return text[:len(text)-tail]
	case len(text) >= 4 && strings.HasPrefix(text, `\"`) && strings.HasSuffix(text, `\"`):
		return text[2 : len(text)-2]
	case opens(first) && closes(last) && len(text) >= head+tail:
		return text[head : len(text)-tail]
	case opens(first):
		return text[head:]
	case closes(last):
		return text[:len(text)-tail]
	}
	return text
}

// Bare is a text without all that may have come along with it.
func Bare(text string) string {
	text = plain(text)
	for inner := peel(text); inner != text; inner = peel(text) {
		text = inner
	}
	return text
}

var keyInLine = regexp.MustCompile(`\bkey"?[=:] *(?:"([^"]*)"|([^\s,]+))`)

// Keys returns what a text may stand for as a key: itself, then ever barer forms.
// A key can hold any of the characters that Bare drops, so the first that exists is meant.
func Keys(text string) []string {
	forms := []string{text}
	add := func(form string) {
		if form != "" && !slices.Contains(forms, form) {
			forms = append(forms, form)
		}
	}
	for outer, layer := "", text; outer != layer && len(forms) < mostForms; outer, layer = layer, peel(layer) {
		add(layer)
		add(plain(layer))
		if label.MatchString(layer) { // which may be the start of the key
			add(strings.TrimRightFunc(plain(layer), stop))
		}
	}
	add(Bare(text))
	add(norm.NFC.String(Bare(text)))
	add(norm.NFD.String(Bare(text)))
	if named := keyInLine.FindStringSubmatch(plain(text)); named != nil {
		add(named[1] + named[2])
	}
	if id, ok := whole(text); ok {
		add(id)
	}
	return forms
}

func whole(text string) (string, bool) {
	digits, ok := hexDigits(Bare(text))
	if !ok || len(digits) != 32 {
		return "", false
	}
	return uuid.MustParse(digits).String(), true
}

// An id that was wrapped at the end of a line has a space after a hyphen.
var hexAndHyphens = regexp.MustCompile(`^[0-9a-f]+(- *[0-9a-f]*)*$`)

func hexDigits(text string) (string, bool) {
	text = strings.ToLower(text)
	return strings.NewReplacer("-", "", " ", "").Replace(text), hexAndHyphens.MatchString(text)
}

const idPattern = `([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\b`

var (
	anyID   = regexp.MustCompile(`(?i)\b` + idPattern)
	namedID = regexp.MustCompile(`(?i)(?:^|[^\w.-])(?:message[-_.]?)?id\\?"? *[=:] *\\?["']?` + idPattern)
)

func matches(pattern *regexp.Regexp, text string) (ids []string) {
	for _, match := range pattern.FindAllStringSubmatch(plain(text), mostForms) {
		if id := strings.ToLower(match[1]); !slices.Contains(ids, id) {
			ids = append(ids, id)
		}
	}
	return ids
}

// ID returns the usual form of a whole UUID, or of the one that a line of a log calls its id.
func ID(text string) (string, bool) {
	if id, ok := whole(text); ok {
		return id, true
	}
	if named := matches(namedID, text); len(named) == 1 {
		return named[0], true
	}
	return "", false
}

// IDsWithin returns the first few UUIDs that stand anywhere in a text.
func IDsWithin(text string) []string { return matches(anyID, text) }

// Words takes a list apart at spaces, commas and semicolons, and bares each part.
func Words(text string) (words []string) {
	for word := range strings.FieldsFuncSeq(plain(text), func(r rune) bool { return strings.ContainsRune(" ,;|、", r) }) {
		if word = Bare(word); strings.Trim(word, "-•") != "" && label.FindString(word+":") != word+":" {
			words = append(words, word)
		}
	}
	return words
}

// IDs reads a command's arguments as a list of ids. What is not one stays in the list, for the caller to refuse.
func IDs(args []string) (ids []string) {
	for _, arg := range args {
		words := Words(arg)
		// A line of a log has one id, whatever else it holds. In a list, a word that is no id is a mistake.
		if id, ok := ID(arg); ok && (strings.Count(arg, "=")+strings.Count(arg, ":") > 1 || len(IDsWithin(arg)) == 0) {
			words = []string{id}
		}
		for _, word := range words {
			if id, ok := ID(word); ok {
				word = id
			}
			ids = append(ids, word)
		}
	}
	return ids
}

// IDStart returns the digits of a text that may be the start of an id.
func IDStart(text string) (string, bool) {
	bare := strings.ToLower(Bare(text))
	digits, ok := hexDigits(bare)
	if !ok || len(digits) < LeastStart || len(digits) >= 32 {
		return "", false
	}
	// Hyphens in other places make it a date or a key.
	return digits, bare == digits || strings.HasPrefix(uuid.MustParse(digits+strings.Repeat("0", 32-len(digits))).String(), bare)
}

var lastGroup = regexp.MustCompile(`^(?:…|\.\.\.|-)?([0-9a-f]{12})$`)

// IDEnd returns the last twelve digits of an id, which is how the pages shorten one.
func IDEnd(text string) (string, bool) {
	match := lastGroup.FindStringSubmatch(strings.ToLower(Bare(text)))
	if match == nil {
		return "", false
	}
	return match[1], true
}
