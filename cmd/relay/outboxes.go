package main

import (
	"errors"
	"strings"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
)

type outboxSettings struct {
	Schemas        config.List `envconfig:"RELAY_SCHEMA" form:"names" default:"outbox" expect:"names, in which * matches anything" desc:"The outbox's schema, or several. A pattern takes only schemas that hold an outbox."`
	Databases      config.List `envconfig:"RELAY_DATABASES" form:"names" expect:"names, in which * matches anything" desc:"The databases on each server. Unset, only the one in its address. A pattern takes only databases that hold an outbox."`
	ShardsFile     config.Text `envconfig:"RELAY_SHARDS_FILE" expect:"the path of a file" desc:"Further servers, one name=URL a line. It is read again when it changes."`
	MaxConnections config.Int  `envconfig:"RELAY_MAX_CONNECTIONS" min:"2" max:"10000" desc:"The most connections to each server, whatever they are for. Unset, it is 20 when there are several outboxes."`
}

func (s *outboxSettings) Check() error {
	var problems []error
	for _, name := range s.Schemas.Value {
		if !strings.Contains(name, "*") {
			problems = append(problems, blame(s.Schemas.Name(), pgschema.Check(name)))
		}
	}
	if s.ShardsFile.Value != "" {
		_, err := config.Shards(&s.ShardsFile)
		problems = append(problems, err)
	}
	return errors.Join(problems...)
}

func (s *outboxSettings) selection(database *databaseSettings) (outboxes.Selection, error) {
	address, err := databaseAddress(&database.URL)
	selection := outboxes.Selection{Address: address, ShardLogin: databaseLogin(), Databases: s.Databases.Value, Schemas: s.Schemas.Value}
	if s.ShardsFile.IsSet() {
		selection.Shards = func() ([]config.Shard, error) { return config.Shards(&s.ShardsFile) }
	}
	return selection, err
}
