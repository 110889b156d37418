package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/dashboard"
)

type httpSettings struct {
	Addr config.Address `envconfig:"RELAY_HTTP_ADDR" default:"127.0.0.1:9464" desc:"Serves the dashboard, /metrics, /healthz and /readyz. Use :9464 for all interfaces."`
}

// newRegistry has the process's own metrics, and those given.
func newRegistry(metrics ...prometheus.Collector) *prometheus.Registry {
	b := readBuild()
	buildInfo := prometheus.NewGauge(prometheus.GaugeOpts{
		Name:        "outbox_relay_build_info",
		Help:        "Always 1; the labels describe the running build.",
		ConstLabels: prometheus.Labels{"version": b.Version, "revision": b.Revision, "goversion": b.GoVersion},
	})
	buildInfo.Set(1)
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics...)
	registry.MustRegister(buildInfo, collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return registry
}

func scrapesOf(metrics ...prometheus.Collector) http.Handler {
	return promhttp.HandlerFor(newRegistry(metrics...), promhttp.HandlerOpts{MaxRequestsInFlight: 16})
}

// routes answers scrapes under any host name. The dashboard checks its own, and answers the probes.
func routes(dashboard, scrapes http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", dashboard)
	mux.Handle("GET /metrics", scrapes)
	return mux
}

// serve answers requests until stop is called, so also while the relay drains.
func serve(ctx context.Context, addr *config.Address, handler http.Handler, log *slog.Logger) (stop func(), err error) {
	listener, err := new(net.ListenConfig).Listen(context.WithoutCancel(ctx), "tcp", addr.Value)
	if err != nil {
		return nil, fmt.Errorf("%w; set %s to a free address, or to off", err, addr.Name())
	}
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: 5 * time.Second,
		ReadTimeout:       10 * time.Second,
		WriteTimeout:      30 * time.Second,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    64 << 10,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
	log.Info("serving the dashboard, metrics and health", "addr", listener.Addr().String())
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Error("no longer serving the dashboard, metrics and health", "error", err)
		}
	}()
	return func() { _ = server.Close() }, nil
}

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
