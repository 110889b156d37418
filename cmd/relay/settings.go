package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/config"
)

// sections lists every variable, for --help, docs/reference.md and the
// warning about unknown names.
func sections() []config.Section {
	all := []config.Section{
		{Title: "Database", Group: &databaseSettings{}},
		{Title: "Outboxes", Group: &outboxSettings{}},
		{Title: "Relay", Group: newRunSettings()},
		{Title: "Destinations", Group: &destinationSettings{}},
		{Title: "For relay receive", Group: &receiveSettings{}},
		{Title: "HTTP", Group: &httpSettings{}},
		{Title: "Dashboard", Group: &dashboardSettings{}},
		{Title: "Log", Group: &logSettings{}},
		{Title: "For relay trace", Group: &traceSettings{}},
	}
	for _, kind := range sinkKinds {
		all = append(all, config.Section{Title: "With RELAY_SINK=" + kind.name, Group: kind.settings()})
	}
	return all
}

type logSettings struct {
	Level  config.Choice `envconfig:"RELAY_LOG_LEVEL" default:"info" oneof:"debug,info,warn,error" desc:"The least severe level that is logged."`
	Format config.Choice `envconfig:"RELAY_LOG_FORMAT" default:"text" oneof:"text,json" desc:"The form of the lines on standard error."`
}

// startLog returns a usable logger even beside an error, and warns of unknown
// variables at once, since a misspelt name often explains a missing one.
func startLog() (*slog.Logger, error) {
	var s logSettings
	err := config.Load(&s)

	levels := map[string]slog.Level{"debug": slog.LevelDebug, "info": slog.LevelInfo, "warn": slog.LevelWarn, "error": slog.LevelError}
	options := &slog.HandlerOptions{Level: levels[s.Level.Value]}
	log := slog.New(slog.NewTextHandler(os.Stderr, options))
	if s.Format.Value == "json" {
		log = slog.New(slog.NewJSONHandler(os.Stderr, options))
	}
	for _, stranger := range strangers() {
		log.Warn("ignoring an unknown variable", "name", stranger.Name, "did_you_mean", stranger.Nearest)
	}
	return log, err
}

// loadSettings starts the log, and fills a group of variables.
func loadSettings(group any) (*slog.Logger, error) {
	log, logErr := startLog()
	return log, mistakes(config.Load(group), logErr)
}

// mistakes gathers errors in the environment into one list, or returns nil.
func mistakes(problems ...error) error {
	joined := errors.Join(problems...)
	if joined == nil {
		return nil
	}
	return fmt.Errorf("the configuration is not valid (`relay run --help` lists the variables):\n  %s",
		strings.ReplaceAll(joined.Error(), "\n", "\n  "))
}

// blame names the variables that an error is about. It passes nil on.
func blame(variables string, err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w", variables, err)
	}
	return nil
}
