// Package pgurl reads a database's address as libpq does, and keeps its password out of errors.
package pgurl

import (
	"errors"
	"io/fs"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// ErrMalformed stands in for pgx's errors, which quote the address, and hide the password only if they can find it.
var ErrMalformed = errors.New("is not a valid PostgreSQL URL or keyword string")

var errSwallowed = errors.New("has its password within another option's value: look for an empty value or a wrong separator before it")

// Parse takes a URL or a keyword string. Its errors read on from the address's name.
func Parse(text string) (*pgxpool.Config, error) {
	config, err := pgxpool.ParseConfig(text)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		if password.MatchString(pathErr.Path) {
			return nil, errSwallowed
		}
		return nil, errors.New("names a file that cannot be read: " + pathErr.Error())
	} else if err != nil {
		return nil, ErrMalformed
	}
	conn := &config.ConnConfig.Config
	if swallowsPassword(conn) {
		return nil, errSwallowed
	}
	// Without a host pgx takes a socket, and prepares no TLS.
	if addresses, _ := option(conn, "hostaddr"); ipList.MatchString(addresses) && strings.HasPrefix(conn.Host, "/") {
		if config, err = pgxpool.ParseConfig(with(text, "host="+addresses)); err != nil {
			return nil, ErrMalformed
		}
	}
	return config, applyOptions(&config.ConnConfig.Config)
}

var (
	password = regexp.MustCompile(`(?i)(^|[^\w.])((ssl)?password|pwd)\s*=|://[^/]*:.*@`)
	ipList   = regexp.MustCompile(`^[0-9a-fA-F.:]+(,[0-9a-fA-F.:]+)*$`)
)

// swallowsPassword looks at all that a connection's errors can quote. In "dbname= password=x", the second option is the first one's value.
func swallowsPassword(conn *pgconn.Config) bool {
	shown := []string{conn.Host, conn.User, conn.Database}
	for _, fallback := range conn.Fallbacks {
		shown = append(shown, fallback.Host)
	}
	for _, value := range conn.RuntimeParams {
		shown = append(shown, value)
	}
	return password.MatchString(strings.Join(shown, "\n"))
}

// with adds an option, which overrides an earlier one of its name.
func with(text, setting string) string {
	switch {
	case !strings.HasPrefix(text, "postgres://") && !strings.HasPrefix(text, "postgresql://"):
		return text + " " + setting
	case strings.Contains(text, "?"):
		return text + "&" + setting
	}
	return text + "?" + setting
}
