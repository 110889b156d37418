package config

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"strings"
)

const (
	fileSuffix   = "_FILE"
	maxFileBytes = 1 << 20
)

// Secret is text that never appears in output. It comes from NAME, or from the
// file that NAME_FILE points to. Tags: expect, which describes it, and form,
// which is "postgres" for the address of a database.
type Secret struct {
	variable
}

// Read returns the value, or "" if it is unset. It reads a file anew each
// time, so that a rotated secret needs no restart.
func (s *Secret) Read() (string, error) {
	if s.file == "" {
		return s.text, nil
	}
	content, err := readFile(s.Source(), s.file)
	if err != nil {
		return "", err
	}
	text := strings.TrimRight(strings.TrimPrefix(string(content), "\uFEFF"), "\r\n")
	if text == "" {
		return "", fmt.Errorf("%s names an empty file: expected %s in it", s.Source(), s.expected())
	}
	return text, nil
}

var (
	oneLine     = regexp.MustCompile(`^([^\x00-\x1f\x7f\x{FFFD}]+)$`)
	bearerToken = regexp.MustCompile(`^(?i:bearer +)?([\w.~+/:=-]+)$`)
)

// Line is Read for a value that may have been saved with space or quotes around it.
func (s *Secret) Line() (string, error) { return s.matching(oneLine) }

// Token is Line for a bearer token, which may also follow the word Bearer.
func (s *Secret) Token() (string, error) { return s.matching(bearerToken) }

func (s *Secret) matching(form *regexp.Regexp) (string, error) {
	text, err := s.Read()
	if err != nil || text == "" {
		return "", err
	}
	match := form.FindStringSubmatch(Clean(text))
	if match == nil {
		return "", fmt.Errorf("%s is not valid: expected %s alone, on one line of UTF-8", s.Source(), s.expected())
	}
	return match[1], nil
}

// Source returns NAME or NAME_FILE, whichever gives the value.
func (s *Secret) Source() string {
	if s.file != "" {
		return s.Name() + fileSuffix
	}
	return s.Name()
}

func (s *Secret) expected() string { return s.tag.Get("expect") }

// The group's Check reads and judges the value, in words that do not quote it.
func (*Secret) parse(string) bool { return true }

func (s *Secret) load() (err error) {
	s.file = Clean(os.Getenv(s.Name() + fileSuffix))
	if s.file != "" && s.text != "" {
		s.file = ""
		return fmt.Errorf("%s and %[1]s%s are both set: expected only one", s.Name(), fileSuffix)
	}
	if s.tag.Get("form") == "postgres" {
		_, _, err = s.Postgres()
	}
	return err
}

// readFile leaves the path out of its errors, since a secret is easily pasted
// where its path belongs.
func readFile(variableName, path string) ([]byte, error) {
	var content []byte
	f, err := os.Open(path)
	if err == nil {
		content, err = io.ReadAll(io.LimitReader(f, maxFileBytes+1))
		err = errors.Join(err, f.Close())
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, fmt.Errorf("%s: expected the path of a readable file: %w", variableName, pathErr.Err)
	}
	if len(content) > maxFileBytes {
		return nil, fmt.Errorf("%s: expected a file of up to 1MiB", variableName)
	}
	return content, err
}
