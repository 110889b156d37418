package config

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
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
	s.file = clean(os.Getenv(s.Name() + fileSuffix))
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

// Postgres reads the secret as a PostgreSQL URL or keyword string, and returns
// it both as text and parsed. An unset secret gives neither.
func (s *Secret) Postgres() (string, *pgx.ConnConfig, error) {
	text, err := s.Read()
	if err != nil || text == "" {
		return "", nil, err
	}
	text = clean(text)
	// pgx's own errors quote the string, and hide the password only if they can find it.
	pool, err := pgxpool.ParseConfig(text)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return "", nil, fmt.Errorf("%s names a file that cannot be read: %w", s.Source(), pathErr)
	}
	if err != nil || misread(text, pool.ConnConfig) {
		return "", nil, fmt.Errorf("%s is not valid: expected postgres://user:password@host:5432/database with "+
			"valid options and any of @ / ? # %% in the password percent-encoded, or keyword=value pairs", s.Source())
	}
	return text, pool.ConnConfig, nil
}

// RefreshLogin gives a new connection the user and password that the secret
// holds now. It suits pgx's BeforeConnect hooks.
func (s *Secret) RefreshLogin(_ context.Context, conn *pgx.ConnConfig) error {
	_, fresh, err := s.Postgres()
	if fresh != nil {
		conn.User, conn.Password = fresh.User, fresh.Password
	}
	return err
}

var (
	settingName = regexp.MustCompile(`^[\w.]+$`)
	// After the host, an @ belongs only in these options.
	loginOption = regexp.MustCompile(`[?&](user|password|sslpassword)=[^&]*`)
	strayAt     = regexp.MustCompile(`^\w+://[^/]*/.*@`)
)

// misread reports whether a string parsed, but with part of a password taken
// for a host, database or setting, whose names appear in connection errors.
func misread(text string, conn *pgx.ConnConfig) bool {
	for name := range conn.RuntimeParams {
		if !settingName.MatchString(name) {
			return true
		}
	}
	hosts := conn.Host
	for _, fallback := range conn.Fallbacks {
		hosts += fallback.Host
	}
	return strings.Contains(hosts, "@") || strayAt.MatchString(loginOption.ReplaceAllString(text, ""))
}
