package main

import (
	"context"
	"log/slog"
	"net/http"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/daemon"
	"github.com/outboxrelay/outbox-relay/internal/dashboard"
	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/metrics"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxes"
	"github.com/outboxrelay/outbox-relay/internal/sinkwrap"
)

// runner is what `relay run` runs: one engine, or a daemon with many.
type runner struct {
	run     func(context.Context) error
	close   func()
	scrapes http.Handler
	// pages records the charts' history until the context ends.
	pages func(context.Context) (http.Handler, error)
}

// runPlan is what both kinds of runner are made from.
type runPlan struct {
	database     *databaseSettings
	board        *dashboardSettings
	destinations []destination
	configs      []engine.Config // one for each destination
	log          *slog.Logger
}

func (p runPlan) site(service dashboard.Service) dashboard.Config {
	return dashboard.Config{Service: service, Token: p.board.token, Hosts: p.board.Hosts.Value, Log: p.log}
}

func (p runPlan) one(schema string) (*runner, error) {
	config, d := p.configs[0], p.destinations[0]
	config.Schema = schema
	e, err := engine.New(config)
	if err != nil {
		return nil, err
	}
	pages := func(ctx context.Context) (http.Handler, error) {
		// The pool lasts as long as the process: closing it would make a shutdown wait for a slow page.
		pool, err := newPool(&p.database.URL, "relay dashboard")
		if err != nil {
			return nil, err
		}
		site := p.site(e)
		site.Destination, site.Sink, site.Retains = d.Destination.Value, d.Sink.Value, d.retains()
		site.Engine, site.Admin = e, admin.New(outboxdb.New(pool, schema))
		board := dashboard.New(site)
		go board.Record(ctx)
		return board.Handler(), nil
	}
	return &runner{run: e.Run, close: e.Close, scrapes: scrapesOf(metrics.New(e)), pages: pages}, nil
}

func (p runPlan) many(selection outboxes.Selection, maxConnections int) (*runner, error) {
	config := daemon.Config{
		Outboxes: selection, MaxConnections: maxConnections, Log: p.log,
		Listen: outboxdb.Address{URL: p.configs[0].ListenDatabaseURL, BeforeConnect: p.configs[0].BeforeListen},
	}
	scrapes := metrics.Many{Several: selection.Several(), Process: newRegistry(), Log: p.log}
	for _, c := range p.configs {
		c.Sink = sinkwrap.Share(c.Sink)
		config.Destinations, scrapes.Destinations = append(config.Destinations, c), append(scrapes.Destinations, c.Destination)
	}
	d, err := daemon.New(config)
	if err != nil {
		return nil, err
	}
	scrapes.Outboxes = func() (all []metrics.Outbox) {
		for _, o := range d.Outboxes() {
			all = append(all, metrics.Outbox{Name: o.Name, Engines: o.Engines})
		}
		return all
	}
	pages := func(ctx context.Context) (http.Handler, error) {
		board := p.manyPages(d)
		go board.Record(ctx)
		return board.Handler(), nil
	}
	return &runner{run: d.Run, close: func() {}, scrapes: scrapes.Handler(), pages: pages}, nil
}

func (p runPlan) manyPages(served *daemon.Daemon) *dashboard.Many {
	var destinations []dashboard.Destination
	for _, d := range p.destinations {
		destinations = append(destinations, dashboard.Destination{Name: d.Destination.Value, Sink: d.Sink.Value, Retains: d.retains()})
	}
	return dashboard.ForMany(p.site(served), dashboard.Daemon{Several: served.Config.Outboxes.Several(), Destinations: destinations, Outboxes: func() (all []dashboard.Outbox) {
		for _, o := range served.Outboxes() {
			shown := dashboard.Outbox{Name: o.Name, Err: o.Err, DB: o.DB}
			for _, e := range o.Engines {
				shown.Engines = append(shown.Engines, e)
			}
			all = append(all, shown)
		}
		return all
	}})
}
