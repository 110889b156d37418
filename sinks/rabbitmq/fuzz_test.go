package rabbitmq

import (
	"net/url"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
)

// A pattern that matches too much lets an unrouted message count as sent.
func FuzzPatternsMatchLikeARegularExpression(f *testing.F) {
	for _, seed := range [][2]string{
		{"audit.#", "audit"}, {"audit.*", "audit"}, {"#.b.#.c", "a.b.b.x.c"}, {"*.*", "."}, {"#", ""}, {"a..b", "a..b"},
		{"audit*", "audit1"}, {" a.b ", "a.b"}, {"a.b", "a.#"}, {strings.Repeat("#.", 60) + "x", strings.Repeat("a.", 120)},
	} {
		f.Add(seed[0], seed[1])
	}
	f.Fuzz(func(t *testing.T, pattern, topic string) {
		parsed, err := parsePatterns([]string{pattern})
		if err != nil {
			require.True(t, strings.ContainsAny(pattern, "*#"))
			return
		}
		got := parsed.match(topic)
		if !utf8.ValidString(pattern) || !utf8.ValidString(topic) {
			return
		}
		// With a dot after each word, a word is simple to describe.
		expression := "^"
		for word := range strings.SplitSeq(strings.TrimSpace(pattern), ".") {
			switch word {
			case "#":
				expression += `([^.]*\.)*`
			case "*":
				expression += `[^.]*\.`
			default:
				expression += regexp.QuoteMeta(word + ".")
			}
		}
		require.Equal(t, regexp.MustCompile(expression+"$").MatchString(topic+"."), got)
	})
}

// A password that was not percent-encoded must not pass for a host, which is logged.
func FuzzPasswordsStaySecret(f *testing.F) {
	for _, seed := range []string{"", "@", "/", "12/", "12#", "12?", "%zz", " ", "@x/", "[", "?auth_mechanism="} {
		f.Add(seed, seed)
	}
	f.Fuzz(func(t *testing.T, before, after string) {
		password := before + "hunter2" + after
		if h, err := parseHost("amqp://u:"+password+"@127.0.0.1/shop", nil); err != nil {
			require.NotContains(t, err.Error(), "hunter2")
		} else {
			require.Equal(t, "127.0.0.1:5672 shop", h.addr+" "+h.uri.Vhost)
		}
		h, err := parseHost("amqp://"+url.UserPassword("u", password).String()+"@127.0.0.1/shop", nil)
		require.NoError(t, err)
		require.Equal(t, password, h.uri.Password)
	})
}
