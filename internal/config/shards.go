package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Shard is a further server.
type Shard struct{ Name, URL string }

var (
	shardName = regexp.MustCompile(`^[\pL\pN_][\pL\pN_.-]{0,62}$`)
	// A line with only a keyword string would otherwise read as a shard named host.
	keywords = []string{"host", "hostaddr", "port", "dbname", "user", "password", "sslmode", "service"}
	lineEnd  = regexp.MustCompile(`\r\n?|\n`)
	// A # in a quoted value, such as a password, starts no comment.
	comment = regexp.MustCompile(`(=\s*'(?:\\.|[^'\\])*')|(?:^|\s)#.*`)
	// Text copied from a web page would read as one long host.
	hardSpace    = regexp.MustCompile(`\x{A0}(\w+=|#)`)
	addressStart = regexp.MustCompile(`^(postgres(ql)?://|\w+\s*=)`)
)

// Shards reads the file that the variable names, which has one name=URL a line.
// Its errors quote no line, since each has a password.
func Shards(file *Text) ([]Shard, error) {
	content, err := readFile(file.Name(), file.Value)
	if err != nil {
		return nil, err
	}
	text, _, err := transform.String(unicode.BOMOverride(unicode.UTF8.NewDecoder()), string(content))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file.Name(), err)
	}
	var shards []Shard
	var problems []error
	for i, line := range lineEnd.Split(hardSpace.ReplaceAllString(text, " $1"), -1) {
		if line = strings.TrimSpace(comment.ReplaceAllString(line, "$1")); line == "" {
			continue
		}
		source := fmt.Sprintf("%s: line %d", file.Name(), i+1)
		name, url, _ := strings.Cut(strings.TrimPrefix(line, "export "), "=")
		name, url = Clean(name), Clean(url)
		switch {
		case !shardName.MatchString(name) || slices.Contains(keywords, name) || !addressStart.MatchString(url):
			err = fmt.Errorf("%s is not valid: expected name=URL, with a name of letters, digits, _ . and -", source)
		case slices.ContainsFunc(shards, func(s Shard) bool { return s.Name == name }):
			err = fmt.Errorf("%s has the name of an earlier line: expected each name once", source)
		default:
			_, err = parsePostgres(source, url)
		}
		shards, problems = append(shards, Shard{name, url}), append(problems, err)
	}
	if err := errors.Join(problems...); err != nil {
		return nil, err
	}
	return shards, nil
}
