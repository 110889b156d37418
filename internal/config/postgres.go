package config

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/pgurl"
)

// Postgres reads the secret as a PostgreSQL URL or keyword string, and returns
// it both as text and parsed. An unset secret gives neither.
func (s *Secret) Postgres() (string, *pgx.ConnConfig, error) {
	text, err := s.Read()
	if err != nil || text == "" {
		return "", nil, err
	}
	text = Clean(text)
	conn, err := parsePostgres(s.Source(), text)
	if err != nil {
		return "", nil, err
	}
	return text, conn, nil
}

func parsePostgres(source, text string) (*pgx.ConnConfig, error) {
	pool, err := pgurl.Parse(text)
	if err != nil && !errors.Is(err, pgurl.ErrMalformed) {
		return nil, fmt.Errorf("%s %w", source, err)
	}
	if err != nil || misread(text, pool.ConnConfig) {
		return nil, fmt.Errorf("%s is not valid: expected postgres://user:password@host:5432/database with "+
			"valid options and any of @ / ? # %% in the password percent-encoded, or keyword=value pairs", source)
	}
	return pool.ConnConfig, nil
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
