package main

import (
	"errors"
	"log/slog"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/nats"
)

type natsSettings struct {
	URL         config.Secret `envconfig:"RELAY_NATS_URL" scope:"address" needed:"true" expect:"nats://, tls://, ws:// or wss:// URLs" desc:"Servers of one cluster, with commas between them."`
	Domain      config.Text   `envconfig:"RELAY_NATS_DOMAIN" expect:"a JetStream domain" desc:"Where the streams are, if the server is a leaf node that does not hold them."`
	InboxPrefix config.Text   `envconfig:"RELAY_NATS_INBOX_PREFIX" default:"_INBOX" expect:"a subject" desc:"Acknowledgements come below it, so the user must be allowed to subscribe there."`

	Username config.Secret `envconfig:"RELAY_NATS_USERNAME" scope:"login" expect:"a user name" desc:"Give at most one login: a user, a token, creds, an nkey, or one in the URL."`
	Password config.Secret `envconfig:"RELAY_NATS_PASSWORD" scope:"login" expect:"a password" desc:"The user's password."`
	Token    config.Secret `envconfig:"RELAY_NATS_TOKEN" scope:"login" expect:"a token" desc:"The server's token."`
	Creds    config.Secret `envconfig:"RELAY_NATS_CREDS" scope:"login" expect:"the text of a .creds file" desc:"A user's JWT and seed. RELAY_NATS_CREDS_FILE takes the path."`
	NKey     config.Secret `envconfig:"RELAY_NATS_NKEY" scope:"login" expect:"a user's seed" desc:"It starts with SU."`

	CAFile   config.Text `envconfig:"RELAY_NATS_TLS_CA_FILE" expect:"the path of a PEM file" desc:"Authorities to trust in place of the system's. Any TLS file makes TLS required."`
	CertFile config.Text `envconfig:"RELAY_NATS_TLS_CERT_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate."`
	KeyFile  config.Text `envconfig:"RELAY_NATS_TLS_KEY_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate's key."`
	TLSFirst config.Bool `envconfig:"RELAY_NATS_TLS_FIRST" default:"false" desc:"Start TLS before the server's greeting, for servers with handshake_first."`
}

func (s *natsSettings) login() (login nats.Login, err error) {
	var userErr, tokenErr, credsErr, nkeyErr error
	login.User, login.Password, userErr = credentials(&s.Username, &s.Password)()
	login.Token, tokenErr = s.Token.Read()
	login.Creds, credsErr = s.Creds.Read()
	login.NKey, nkeyErr = s.NKey.Read()
	return login, errors.Join(userErr, tokenErr, credsErr, nkeyErr)
}

func (s *natsSettings) open(*slog.Logger) (sinks.Sink, error) {
	_, urlErr := s.URL.Read()
	_, loginErr := s.login()
	tlsConfig, tlsErr := config.TLS(&s.CAFile, &s.CertFile, &s.KeyFile)
	if err := errors.Join(urlErr, loginErr, tlsErr); err != nil {
		return nil, err
	}
	sink, err := nats.New(nats.Config{
		ReadURL:     s.URL.Read,
		Login:       s.login,
		TLS:         tlsConfig,
		TLSFirst:    s.TLSFirst.Value,
		Domain:      s.Domain.Value,
		InboxPrefix: s.InboxPrefix.Value,
	})
	return sink, blame(config.Sources(s, "RELAY_NATS_*"), err)
}
