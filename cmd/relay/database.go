package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/awslogin"
	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

type databaseSettings struct {
	URL  config.Secret `envconfig:"RELAY_DATABASE_URL" needed:"true" form:"postgres" expect:"a PostgreSQL URL or keyword=value string" desc:"The database that holds the outbox or the inbox. It may be a transaction pooler."`
	Auth config.Choice `envconfig:"RELAY_DATABASE_AUTH" default:"password" oneof:"password,aws-iam" desc:"With aws-iam, each connection logs in with a new RDS token. Shards and other addresses that have a password keep it."`
}

func (s *databaseSettings) Check() error {
	if _, conn, _ := s.URL.Postgres(); conn != nil && s.Auth.Value == awsIAM && awslogin.HasPassword(conn) {
		return fmt.Errorf("%s has a password, or the password file has one for it: expected none, since %s is %s", s.URL.Source(), s.Auth.Name(), awsIAM)
	}
	return nil
}

const awsIAM = "aws-iam"

// databaseLogin prepares a connection to any of the process's databases. They share one set of AWS credentials.
var databaseLogin = sync.OnceValue(func() func(context.Context, *pgx.ConnConfig) error {
	var settings databaseSettings
	_ = config.Load(&settings) // the command reports its mistakes
	var account awslogin.Account
	return func(_ context.Context, conn *pgx.ConnConfig) error {
		if settings.Auth.Value == awsIAM {
			account.LogInToRDS(conn)
		}
		return nil
	}
})

func databaseAddress(url *config.Secret) (outboxdb.Address, error) {
	text, _, err := url.Postgres()
	login := databaseLogin()
	return outboxdb.Address{URL: text, BeforeConnect: func(ctx context.Context, conn *pgx.ConnConfig) error {
		if err := url.RefreshLogin(ctx, conn); err != nil {
			return err
		}
		return login(ctx, conn)
	}}, err
}

// newPool does not connect. The name shows in pg_stat_activity.
func newPool(url *config.Secret, name string) (*pgxpool.Pool, error) {
	address, err := databaseAddress(url)
	if err != nil {
		return nil, err
	}
	return address.CommandPool(name)
}

const schemaTimeout = 30 * time.Second

// withSchema opens the database at url for as long as use takes, once it has
// checked that the schema is there.
func withSchema(ctx context.Context, url *config.Secret, schema string, use func(*pgxpool.Pool) error) error {
	pool, err := newPool(url, "relay command")
	if err != nil {
		return err
	}
	defer pool.Close()
	ctx, cancel := context.WithTimeout(ctx, schemaTimeout)
	defer cancel()
	if err := migrate.Check(ctx, pool, schema); err != nil {
		return fmt.Errorf("%s: %w", url.Source(), err)
	}
	return use(pool)
}

// withDatabase is withSchema for RELAY_DATABASE_URL.
func withDatabase(ctx context.Context, schema string, use func(*pgxpool.Pool) error) error {
	var database databaseSettings
	if _, err := loadSettings(&database); err != nil {
		return err
	}
	return withSchema(ctx, &database.URL, schema, use)
}

// openOutbox is the one outbox that a command works on.
type openOutbox struct {
	*admin.Admin
	db     *outboxdb.DB
	pool   *pgxpool.Pool
	source string // of its address, for errors
}

// open checks nothing in the outbox. The caller closes its pool.
func (t *target) open(ctx context.Context) (*openOutbox, error) {
	place, err := t.one(ctx)
	if err != nil {
		return nil, err
	}
	address, err := t.AddressOf(place)
	if err != nil {
		return nil, err
	}
	o := &openOutbox{source: t.database.URL.Source()}
	if o.pool, err = address.CommandPool("relay command"); err != nil {
		return nil, err
	}
	o.db = outboxdb.New(o.pool, place.Schema)
	if o.Admin = admin.New(o.db); t.Several() {
		o.Outbox, o.source = place.Name(), term.Word(place.Name())
	}
	return o, nil
}

func (o *openOutbox) checkSchema(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, schemaTimeout)
	defer cancel()
	return blame(o.source, o.db.CheckSchema(ctx))
}

// withOne opens the one outbox for as long as use takes, once it has checked its schema.
func (t *target) withOne(ctx context.Context, use func(*openOutbox) error) error {
	o, err := t.open(ctx)
	if err != nil {
		return err
	}
	defer o.pool.Close()
	if err := o.checkSchema(ctx); err != nil {
		return err
	}
	return use(o)
}

// withOutbox is for the commands that change things.
func withOutbox(cmd *cobra.Command, use func(*openOutbox) error) error {
	t, err := loadTarget(cmd)
	if err != nil {
		return err
	}
	return t.withOne(cmd.Context(), use)
}
