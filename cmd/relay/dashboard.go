package main

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/dashboard"
)

const shortestToken = 16

type dashboardSettings struct {
	Token config.Secret `envconfig:"RELAY_ADMIN_TOKEN" expect:"a random text of at least 16 characters" desc:"Signs operators in, to see messages and to retry or discard. Without it the dashboard shows totals only."`
	Hosts config.List   `envconfig:"RELAY_ADMIN_HOSTS" expect:"host names" desc:"Names that the dashboard answers to, beside localhost and IP addresses. Probes and scrapes may use any."`
}

var hostName = regexp.MustCompile(`^[\w.:-]+$`)

// Check also cuts each host down to its name.
func (s *dashboardSettings) Check() error {
	for i, host := range s.Hosts.Value {
		if s.Hosts.Value[i] = dashboard.Hostname(host); !hostName.MatchString(s.Hosts.Value[i]) {
			return fmt.Errorf("%s: item %d is not valid: expected a whole name such as relay.example.com", s.Hosts.Name(), i+1)
		}
	}
	_, err := s.token()
	return err
}

// token judges the value at each read, since its file may have been replaced.
func (s *dashboardSettings) token() (string, error) {
	token, err := s.Token.Read()
	if token = strings.TrimSpace(token); err == nil && s.Token.IsSet() && len(token) < shortestToken {
		return "", fmt.Errorf("%s is too short: expected at least %d characters, as from `openssl rand -hex 16`", s.Token.Source(), shortestToken)
	}
	return token, err
}

// start records the charts' history until the context ends, and returns the pages.
func (s *dashboardSettings) start(ctx context.Context, database *databaseSettings, run *runSettings,
	engine dashboard.Engine, log *slog.Logger,
) (http.Handler, error) {
	// The pool lasts as long as the process: closing it would make a shutdown wait for a slow page.
	pool, err := newPool(&database.URL, "relay dashboard")
	if err != nil {
		return nil, err
	}
	board := dashboard.New(dashboard.Config{
		Destination: run.Destination.Value, Sink: run.Sink.Value,
		Retains: run.Retention.Word == "forever" || run.Retention.Value >= time.Minute,
		Engine:  engine, Admin: admin.New(pool), Token: s.token, Hosts: s.Hosts.Value, Log: log,
	})
	go board.Record(ctx)
	return board.Handler(), nil
}
