package main

import (
	"fmt"
	"log/slog"

	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/servicebus"
)

type serviceBusSettings struct {
	ConnectionString config.Secret `envconfig:"RELAY_SERVICEBUS_CONNECTION_STRING" scope:"address,login" expect:"a connection string" desc:"The namespace and its key. It is read once, at the start."`
	Namespace        config.Text   `envconfig:"RELAY_SERVICEBUS_NAMESPACE" scope:"address,login" expect:"a host such as shop.servicebus.windows.net" desc:"In place of a connection string, to log in with an Azure identity."`
	Entity           config.Text   `envconfig:"RELAY_SERVICEBUS_ENTITY" expect:"a queue's or topic's name" desc:"The entity for every message. Unset, each topic is the name of one."`
}

func (s *serviceBusSettings) Check() error {
	if s.ConnectionString.IsSet() == s.Namespace.IsSet() {
		return fmt.Errorf("%s and %s: expected exactly one", s.ConnectionString.Name(), s.Namespace.Name())
	}
	return nil
}

func (s *serviceBusSettings) open(*slog.Logger) (_ sinks.Sink, err error) {
	cfg := servicebus.Config{Namespace: s.Namespace.Value, Entity: s.Entity.Value}
	if cfg.ConnectionString, err = s.ConnectionString.Read(); err != nil {
		return nil, err
	}
	if s.Namespace.IsSet() {
		if cfg.Credential, err = azidentity.NewDefaultAzureCredential(nil); err != nil {
			return nil, fmt.Errorf("AZURE_*: %w", err)
		}
	}
	sink, err := servicebus.New(cfg)
	return sink, blame(config.Sources(s, "RELAY_SERVICEBUS_*"), err)
}
