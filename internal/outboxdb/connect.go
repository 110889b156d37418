package outboxdb

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/url"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/pgpool"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
	"github.com/outboxrelay/outbox-relay/internal/pgurl"
)

const (
	applicationName       = "outbox-relay"
	connectTimeout        = 5 * time.Second
	commandConnectTimeout = 10 * time.Second
)

// Address says how to reach the database.
type Address struct {
	URL           string
	BeforeConnect func(context.Context, *pgx.ConnConfig) error // optional
}

// parse returns the address with the settings that every connection needs.
func (a Address) parse(timeout time.Duration) (*pgxpool.Config, error) {
	config, err := pgurl.Parse(a.URL)
	if err != nil {
		return nil, fmt.Errorf("the database address %w", err)
	}
	config.BeforeConnect, config.PingTimeout = a.BeforeConnect, timeout/2
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, timeout)
	config.ConnConfig.RuntimeParams["client_encoding"] = "UTF8"
	return config, nil
}

// primary is parse for a relay, which of several hosts needs the one that takes writes.
func (a Address) primary(timeout time.Duration) (*pgxpool.Config, error) {
	config, err := a.parse(timeout)
	if err != nil {
		return nil, err
	}
	config.ConnConfig.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	if config.ConnConfig.DefaultQueryExecMode != pgx.QueryExecModeCacheStatement {
		config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	return config, nil
}

// CommandPool makes a small pool that also works through a transaction pooler.
// It does not connect. The name shows in pg_stat_activity, unless the address has one.
func (a Address) CommandPool(name string) (*pgxpool.Pool, error) {
	config, err := a.parse(commandConnectTimeout)
	if err != nil {
		return nil, err
	}
	config.MaxConns, config.MinConns, config.MaxConnIdleTime = 2, 0, time.Minute
	config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	nameByDefault(config, name)
	return pgxpool.NewWithConfig(context.Background(), config)
}

// ReceiverPool makes the pool of `relay receive`, on the host that takes writes.
// It also works through a transaction pooler, and does not connect.
func (a Address) ReceiverPool() (*pgxpool.Pool, error) {
	config, err := a.primary(connectTimeout)
	if err != nil {
		return nil, err
	}
	config.MaxConns, config.MinConns = 4, 0
	config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	nameByDefault(config, "relay receive")
	return pgxpool.NewWithConfig(context.Background(), config)
}

// DoctorPool makes a pool of one connection, to the host that a relay would choose.
func (a Address) DoctorPool() (*pgxpool.Pool, error) {
	config, err := a.primary(commandConnectTimeout)
	if err != nil {
		return nil, err
	}
	config.MaxConns, config.MinConns = 1, 0
	config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec
	nameByDefault(config, "relay doctor")
	return pgxpool.NewWithConfig(context.Background(), config)
}

func nameByDefault(config *pgxpool.Config, name string) {
	settings := config.ConnConfig.RuntimeParams
	settings["application_name"] = cmp.Or(settings["application_name"], name)
}

func (a Address) beforeConnect(ctx context.Context, conn *pgx.ConnConfig) error {
	if a.BeforeConnect == nil {
		return nil
	}
	return a.BeforeConnect(ctx, conn)
}

// Database returns the name of the one that the address leads to.
func (a Address) Database() (string, error) {
	config, err := a.parse(connectTimeout)
	if err != nil {
		return "", err
	}
	return cmp.Or(config.ConnConfig.Database, config.ConnConfig.User), nil
}

// Validate checks the address without connecting.
func (a Address) Validate() error {
	_, err := a.parse(connectTimeout)
	return err
}

// ApplicationName is how the connections of a destination's relays are known in pg_stat_activity.
// Eight hex digits follow, which tell relays apart. The address's own name goes before, as far as it fits.
func ApplicationName(schema, destination string) string {
	// The server keeps 63 bytes, and its versions differ on those outside ASCII.
	name, outbox := url.PathEscape(destination), ""
	if schema != DefaultSchema {
		outbox = fmt.Sprintf("/%x", pgschema.LockSpace(schema))
	}
	return applicationName + " " + name[:min(len(name), 40-len(outbox))] + outbox + " "
}

// daemonName is ApplicationName for a daemon with many outboxes.
func daemonName(number int32) string { return fmt.Sprintf("%s */%d ", applicationName, number) }

var notASCII = regexp.MustCompile(`[^ -~]`)

func nameRelay(config *pgxpool.Config, start string) {
	settings, name := config.ConnConfig.RuntimeParams, fmt.Sprintf("%s%08x", start, rand.Uint32())
	own := notASCII.ReplaceAllString(settings["application_name"], "?")
	settings["application_name"] = strings.TrimSpace(own[:min(len(own), 62-len(name))] + " " + name)
}

// Pool makes the pool of one relay, with at most conns connections. It does not connect.
func (a Address) Pool(schema, destination string, conns int) (*pgxpool.Pool, error) {
	config, err := a.primary(connectTimeout)
	if err != nil {
		return nil, err
	}
	nameRelay(config, ApplicationName(schema, destination))
	config.MaxConns, config.BeforeConnect = int32(conns), a.mindingPoolers()
	return pgxpool.NewWithConfig(context.Background(), config)
}

// mindingPoolers returns a beforeConnect that also turns named prepared statements off behind a pooler.
func (a Address) mindingPoolers() func(context.Context, *pgx.ConnConfig) error {
	var known, pooled atomic.Bool
	return func(ctx context.Context, conn *pgx.ConnConfig) error {
		if err := a.beforeConnect(ctx, conn); err != nil {
			return err
		}
		if !known.Load() {
			behind, err := behindPooler(ctx, conn)
			if err != nil {
				return err
			}
			pooled.Store(behind)
			known.Store(true)
		}
		if pooled.Load() {
			conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
		}
		return nil
	}
}

// behindPooler reports whether named prepared statements may be unsafe.
func behindPooler(ctx context.Context, config *pgx.ConnConfig) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, config.ConnectTimeout*time.Duration(2+len(config.Fallbacks)))
	defer cancel()
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return false, err
	}
	defer pgpool.Close(conn)
	return isPooled(ctx, conn)
}

// isPooled knows a pooler by the process id of its own making with which it greets its clients.
func isPooled(ctx context.Context, conn *pgx.Conn) (bool, error) {
	var pid uint32
	err := conn.QueryRow(ctx, `SELECT pg_backend_pid()`, pgx.QueryExecModeSimpleProtocol).Scan(&pid)
	return pid != conn.PgConn().PID(), err
}
