package main

import (
	"fmt"
	"log/slog"
	"net/http"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/dashboard"
	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
)

func inboxDashboardCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "dashboard",
		Short: "Serve the inbox's dashboard until stopped",
		Long:  "Serve the inbox's dashboard on RELAY_HTTP_ADDR until stopped. `relay receive` serves it too.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var database databaseSettings
			var board dashboardSettings
			var web httpSettings
			log, logErr := startLog()
			if err := mistakes(config.Load(&database, &board, &web), logErr); err != nil {
				return err
			} else if web.Addr.Value == "" {
				return fmt.Errorf("%s is off: expected an address to serve on", web.Addr.Name())
			}
			return withSchema(cmd.Context(), &database.URL, "inbox", func(pool *pgxpool.Pool) error {
				stop, err := serve(cmd.Context(), &web.Addr, board.pagesOn(pool, nil, dashboard.Receiver{}, log), log)
				if err != nil {
					return err
				}
				defer stop()
				<-cmd.Context().Done()
				return nil
			})
		},
	}
}

func (s *dashboardSettings) inboxPages(database *databaseSettings, receiver dashboard.Service, consumer string, log *slog.Logger) (http.Handler, error) {
	pool, err := newPool(&database.URL, "relay dashboard")
	if err != nil {
		return nil, err
	}
	return s.pagesOn(pool, receiver, dashboard.Receiver{Consumer: consumer, Ready: receiver.Ready}, log), nil
}

func (s *dashboardSettings) pagesOn(pool *pgxpool.Pool, service dashboard.Service, r dashboard.Receiver, log *slog.Logger) http.Handler {
	site := dashboard.Config{Service: service, Token: s.token, Hosts: s.Hosts.Value, Log: log}
	return dashboard.ForInbox(site, inboxdb.New(pool, inboxdb.DefaultSchema), r)
}
