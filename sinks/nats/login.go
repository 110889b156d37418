package nats

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"
)

// Login holds one way to log in, or none.
type Login struct {
	User, Password string
	Token          string
	// Creds is the text of a .creds file: a user's JWT and seed.
	Creds string
	// NKey is a user's seed, which starts with SU.
	NKey string
}

// access reads the servers and the login anew, since their files may have been replaced.
func (s *Sink) access() (servers []*url.URL, option nats.Option, err error) {
	list, login := s.cfg.URL, Login{}
	if s.cfg.ReadURL != nil {
		if list, err = s.cfg.ReadURL(); err != nil {
			return nil, nil, err
		}
	}
	if s.cfg.Login != nil {
		if login, err = s.cfg.Login(); err != nil {
			return nil, nil, err
		}
	}
	servers, urlErr := parseServers(list)
	if login != (Login{}) && slices.ContainsFunc(servers, func(u *url.URL) bool { return u.User != nil }) {
		urlErr = errors.New("a URL has a login in it, and another is given apart: expected only one")
	}
	option, err = login.option()
	return servers, option, errors.Join(urlErr, err)
}

// parseServers never quotes a URL, which may have a password in it.
func parseServers(list string) (servers []*url.URL, err error) {
	for i, text := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == '\n' }) {
		if text = strings.TrimSpace(text); text == "" {
			continue
		}
		// With an @ and no scheme, it may be the rest of a password that has a comma.
		if !strings.Contains(text, "://") && !strings.Contains(list, "@") {
			text = "nats://" + text
		}
		u, err := url.Parse(text)
		if err != nil || !isServer(u) {
			return nil, fmt.Errorf("URL %d is not valid: expected nats://host:port, or tls://, ws:// or wss://, with any password percent-encoded", i+1)
		}
		servers = append(servers, u)
	}
	if len(servers) == 0 {
		return nil, errors.New("expected a URL such as nats://host:4222")
	}
	return servers, nil
}

func isServer(u *url.URL) bool {
	if u.Hostname() == "" || u.RawQuery+u.Fragment != "" || strings.Contains(u.Path, "@") {
		return false
	}
	return u.Scheme == "ws" || u.Scheme == "wss" || (u.Scheme == "nats" || u.Scheme == "tls") && len(u.Path) <= 1
}

func (l Login) option() (nats.Option, error) {
	ways := slices.DeleteFunc([]string{l.User + l.Password, l.Token, l.Creds, l.NKey}, func(way string) bool { return way == "" })
	switch {
	case len(ways) > 1:
		return nil, errors.New("expected only one of a user and password, a token, creds and an nkey")
	case l.Password != "" && l.User == "":
		return nil, errors.New("a password is given, but no user")
	case l.Token != "":
		return nats.Token(l.Token), nil
	case l.Creds != "":
		// The client would send any text as the JWT, even a seed.
		jwt := regexp.MustCompile(`eyJ[\w-]+\.[\w-]+\.[\w-]+`).FindString(l.Creds)
		key, err := userKey(l.Creds)
		if jwt == "" || err != nil {
			return nil, errors.New("the creds are not valid: expected the text of a .creds file, with a user's JWT and seed")
		}
		return nats.UserJWT(func() (string, error) { return jwt, nil }, key.Sign), nil
	case l.NKey != "":
		key, err := userKey(l.NKey)
		if err != nil {
			return nil, errors.New("the nkey is not valid: expected a user's seed, which starts with SU")
		}
		public, err := key.PublicKey()
		return nats.Nkey(public, key.Sign), err
	default:
		return nats.UserInfo(l.User, l.Password), nil
	}
}

// userKey finds the seed wherever it stands. The library's own search fails on CRLF and on indented text.
func userKey(text string) (nkeys.KeyPair, error) {
	return nkeys.FromSeed([]byte(regexp.MustCompile(`\bSU[A-Z2-7]{56}\b`).FindString(text)))
}
