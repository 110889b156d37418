package rabbitmq

import (
	"fmt"
	"slices"
	"strings"
)

// patterns are topic patterns, split into words.
type patterns [][]string

func parsePatterns(texts []string) (patterns, error) {
	var parsed patterns
	for _, text := range texts {
		words := strings.Split(strings.TrimSpace(text), ".")
		for _, word := range words {
			if len(word) > 1 && strings.ContainsAny(word, "*#") {
				return nil, fmt.Errorf("topic pattern %q: * and # must be whole words, as in orders.* or audit.#", text)
			}
		}
		parsed = append(parsed, words)
	}
	return parsed, nil
}

func (p patterns) match(topic string) bool {
	if len(p) == 0 {
		return false
	}
	words := strings.Split(topic, ".")
	return slices.ContainsFunc(p, func(pattern []string) bool { return matchWords(pattern, words) })
}

// matchWords backtracks only to the latest #, which keeps it quadratic at worst.
func matchWords(pattern, words []string) bool {
	p, w, afterHash, swallowed := 0, 0, -1, 0
	for w < len(words) {
		switch {
		case p < len(pattern) && pattern[p] == "#":
			p++
			afterHash, swallowed = p, w
		case p < len(pattern) && (pattern[p] == "*" || pattern[p] == words[w]):
			p, w = p+1, w+1
		case afterHash >= 0:
			swallowed++
			p, w = afterHash, swallowed
		default:
			return false
		}
	}
	return !slices.ContainsFunc(pattern[p:], func(word string) bool { return word != "#" })
}
