package main

import (
	"errors"
	"log/slog"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/mqtt"
)

type mqttSettings struct {
	URL           config.Secret `envconfig:"RELAY_MQTT_URL" scope:"address" needed:"true" expect:"an mqtt:// or mqtts:// URL" desc:"The broker, which must speak MQTT 5."`
	Username      config.Secret `envconfig:"RELAY_MQTT_USERNAME" scope:"login" expect:"a user name" desc:"Unset, the relay connects without one."`
	Password      config.Secret `envconfig:"RELAY_MQTT_PASSWORD" scope:"login" expect:"a password" desc:"Unset, the relay connects without one."`
	ClientID      config.Text   `envconfig:"RELAY_MQTT_CLIENT_ID" default:"relay" expect:"a name" max:"100" desc:"The start of each connection's client id, which ends in 16 random characters."`
	QoS           config.Int    `envconfig:"RELAY_MQTT_QOS" default:"1" min:"1" max:"2" desc:"The quality of service of every message."`
	AllowUnrouted config.List   `envconfig:"RELAY_MQTT_ALLOW_UNROUTED" expect:"topic filters such as audit/#" desc:"Topics that count as sent when they have no subscriber."`

	CAFile   config.Text `envconfig:"RELAY_MQTT_TLS_CA_FILE" expect:"the path of a PEM file" desc:"Authorities to trust for mqtts:// in place of the system's."`
	CertFile config.Text `envconfig:"RELAY_MQTT_TLS_CERT_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate."`
	KeyFile  config.Text `envconfig:"RELAY_MQTT_TLS_KEY_FILE" scope:"login" expect:"the path of a PEM file" desc:"The client certificate's key."`
}

func (s *mqttSettings) open(*slog.Logger) (sinks.Sink, error) {
	url, urlErr := s.URL.Read()
	_, _, loginErr := credentials(&s.Username, &s.Password)()
	tlsConfig, tlsErr := config.TLS(&s.CAFile, &s.CertFile, &s.KeyFile)
	if err := errors.Join(urlErr, loginErr, tlsErr); err != nil {
		return nil, err
	}
	sink, err := mqtt.New(mqtt.Config{
		URL:           url,
		Credentials:   credentials(&s.Username, &s.Password),
		ClientID:      s.ClientID.Value,
		QoS:           s.QoS.Value,
		AllowUnrouted: s.AllowUnrouted.Value,
		TLS:           tlsConfig,
	})
	return sink, blame(config.Sources(s, "RELAY_MQTT_*"), err)
}
