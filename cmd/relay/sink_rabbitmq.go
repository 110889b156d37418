package main

import (
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"slices"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/rabbitmq"
)

type rabbitMQSettings struct {
	URL           config.Secret `envconfig:"RELAY_RABBITMQ_URL" scope:"address" needed:"true" expect:"amqp:// or amqps:// URLs, separated by commas" desc:"The nodes to try."`
	Exchange      config.Text   `envconfig:"RELAY_RABBITMQ_EXCHANGE" default:"outbox" expect:"a name" max:"255" desc:"For rows that name no exchange. Only outbox is declared when missing; amq.default is the default exchange."`
	AllowUnrouted config.List   `envconfig:"RELAY_RABBITMQ_ALLOW_UNROUTED" expect:"topic patterns such as audit.#" desc:"Topics that count as sent when no queue is bound to them."`

	CAFile   config.Text `envconfig:"RELAY_RABBITMQ_TLS_CA_FILE" expect:"the path of a PEM file" desc:"Authorities to trust for amqps:// in place of the system's."`
	CertFile config.Text `envconfig:"RELAY_RABBITMQ_TLS_CERT_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate."`
	KeyFile  config.Text `envconfig:"RELAY_RABBITMQ_TLS_KEY_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate's key."`
}

func (s *rabbitMQSettings) Check() error {
	_, urlErr := s.urls()
	_, tlsErr := config.TLS(&s.CAFile, &s.CertFile, &s.KeyFile)
	return errors.Join(urlErr, tlsErr)
}

func (s *rabbitMQSettings) urls() ([]string, error) {
	text, err := s.URL.Read()
	if err != nil {
		return nil, err
	}
	urls := config.Split(text)
	for i, item := range urls {
		// An @ after the host means that part of a password would pass for a
		// host or a virtual host, and so reach the log.
		u, err := url.Parse(item)
		if err != nil || !slices.Contains([]string{"amqp", "amqps"}, u.Scheme) || u.Opaque != "" ||
			strings.Contains(u.EscapedPath()+u.RawQuery+u.Fragment, "@") {
			return nil, fmt.Errorf("%s: URL %d is not valid: expected amqp://user:password@host:5672/vhost or amqps://, "+
				"with any of , / ? # %% in the password percent-encoded", s.URL.Source(), i+1)
		}
		if u.Scheme == "amqp" && (s.CAFile.IsSet() || s.CertFile.IsSet()) {
			return nil, fmt.Errorf("%s: URL %d is not encrypted: expected amqps://, since a TLS file is given", s.URL.Source(), i+1)
		}
	}
	return urls, nil
}

func (s *rabbitMQSettings) open(log *slog.Logger) (sinks.Sink, error) {
	urls, urlErr := s.urls()
	tlsConfig, tlsErr := config.TLS(&s.CAFile, &s.CertFile, &s.KeyFile)
	if err := errors.Join(urlErr, tlsErr); err != nil {
		return nil, err
	}
	sink, err := rabbitmq.New(rabbitmq.Config{
		URLs:          urls,
		RefreshURLs:   s.urls,
		Exchange:      s.Exchange.Value,
		AllowUnrouted: s.AllowUnrouted.Value,
		TLS:           tlsConfig,
		Logger:        log,
	})
	return sink, blame(config.Sources(s, "RELAY_RABBITMQ_*"), err)
}
