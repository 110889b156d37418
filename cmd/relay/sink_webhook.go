package main

import (
	"errors"
	"log/slog"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/webhook"
)

type webhookSettings struct {
	URL           config.Secret   `envconfig:"RELAY_WEBHOOK_URL" scope:"address" needed:"true" expect:"an https:// or http:// URL" desc:"Where every message is posted. A user and password in it log in by basic authentication."`
	Secret        config.Secret   `envconfig:"RELAY_WEBHOOK_SECRET" scope:"login" needed:"true" expect:"secrets of the form whsec_BASE64, separated by commas" desc:"Each adds a signature, so list the old and the new one while you rotate."`
	Authorization config.Secret   `envconfig:"RELAY_WEBHOOK_AUTHORIZATION" scope:"login" expect:"a header's value, such as Bearer and a token" desc:"Sent as the Authorization header."`
	Timeout       config.Duration `envconfig:"RELAY_WEBHOOK_TIMEOUT" default:"10s" min:"10ms" max:"20m" desc:"How long a request may take. It always gets less than half of RELAY_CLAIM_TIMEOUT."`
	Concurrency   config.Int      `envconfig:"RELAY_WEBHOOK_CONCURRENCY" default:"64" min:"1" max:"4096" desc:"The most requests in flight. Divided by RELAY_WORKERS, it also caps RELAY_BATCH_SIZE."`

	CAFile   config.Text `envconfig:"RELAY_WEBHOOK_TLS_CA_FILE" expect:"the path of a PEM file" desc:"Authorities to trust for https:// in place of the system's."`
	CertFile config.Text `envconfig:"RELAY_WEBHOOK_TLS_CERT_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate."`
	KeyFile  config.Text `envconfig:"RELAY_WEBHOOK_TLS_KEY_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate's key."`
}

// endpoint reads the files anew at each call, since they may have been replaced.
func (s *webhookSettings) endpoint() (webhook.Endpoint, error) {
	url, urlErr := s.URL.Read()
	secrets, secretErr := s.Secret.Read()
	authorization, authorizationErr := s.Authorization.Read()
	e := webhook.Endpoint{URL: config.Clean(url), Secrets: splitSecrets(secrets), Authorization: config.Clean(authorization)}
	if urlErr == nil {
		urlErr = blame(s.URL.Source(), webhook.CheckURL(e.URL))
	}
	if secretErr == nil {
		secretErr = blame(s.Secret.Source(), webhook.CheckSecrets(e.Secrets))
	}
	return e, errors.Join(urlErr, secretErr, authorizationErr)
}

// splitSecrets takes commas and white space as separators, except where openssl
// or base64 has wrapped a long secret. Its rest is too short to be one itself.
func splitSecrets(text string) (secrets []string) {
	full := false // the last part fills a line of theirs
	for _, item := range config.Split(text) {
		for part := range strings.FieldsSeq(item) {
			if part = strings.Trim(part, `"'`); full && len(part) <= 24 && !strings.HasPrefix(part, "whsec_") {
				secrets[len(secrets)-1] += part
			} else {
				secrets = append(secrets, part)
			}
			n := len(strings.TrimPrefix(part, "whsec_"))
			full = (n == 64 || n == 76) && !strings.HasSuffix(part, "=")
		}
	}
	return secrets
}

func (s *webhookSettings) open(*slog.Logger) (sinks.Sink, error) {
	_, endpointErr := s.endpoint()
	tlsConfig, tlsErr := config.TLS(&s.CAFile, &s.CertFile, &s.KeyFile)
	if err := errors.Join(endpointErr, tlsErr); err != nil {
		return nil, err
	}
	sink, err := webhook.New(webhook.Config{Endpoint: s.endpoint, Timeout: s.Timeout.Value, Concurrency: s.Concurrency.Value, TLS: tlsConfig})
	return sink, blame(config.Sources(s, "RELAY_WEBHOOK_*"), err)
}

// batchSizeFor keeps a claim from taking rows that a webhook has no turn for.
func (s *runSettings) batchSizeFor(sink sinks.Sink) int {
	if hook, ok := sink.(*webhook.Sink); ok {
		return min(s.BatchSize.Value, hook.BatchSize(s.Workers.Value))
	}
	return s.BatchSize.Value
}
