package outboxdb

import (
	"cmp"
	"context"
	"net"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/pgpool"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
)

// mostStatements bounds the prepared statements of a connection that many outboxes share. Each has about twenty.
const mostStatements = 256

// Server is a login to a server with many outboxes, which share a budget of connections.
type Server struct {
	// Host tells servers apart, and Own is the database that the address names.
	Host, User, Own string

	pool          *pgpool.Pool
	config        *pgx.ConnConfig
	beforeConnect func(context.Context, *pgx.ConnConfig) error
	lockTimeout   time.Duration
}

// Use says what a Server is for.
type Use struct {
	// Daemon is the number of a daemon's settings, as in Enlist. For a command it is zero, and
	// Command is the name in pg_stat_activity.
	Daemon  int32
	Command string
	// Pool returns the budget of a host.
	Pool func(host string) *pgpool.Pool
}

// Server does not connect.
func (a Address) Server(use Use) (*Server, error) {
	parse, timeout := a.parse, commandConnectTimeout
	if use.Daemon != 0 {
		parse, timeout = a.primary, connectTimeout
	}
	config, err := parse(timeout)
	if err != nil {
		return nil, err
	}
	s := &Server{config: config.ConnConfig}
	s.config.StatementCacheCapacity, s.config.DescriptionCacheCapacity = mostStatements, mostStatements
	if use.Daemon != 0 {
		// A connection that waits for one outbox's lock is missed by all the others.
		s.beforeConnect, s.lockTimeout = a.mindingPoolers(), 100*time.Millisecond
		nameRelay(config, daemonName(use.Daemon))
	} else {
		s.beforeConnect, s.lockTimeout = a.beforeConnect, 2*time.Second
		s.config.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
		nameByDefault(config, use.Command)
	}
	s.Host, s.Own = net.JoinHostPort(s.config.Host, strconv.Itoa(int(s.config.Port))), cmp.Or(s.config.Database, s.config.User)
	s.User, s.pool = s.config.User, use.Pool(s.Host)
	return s, nil
}

// Database is one of a server's.
type Database struct {
	*pgpool.Database
	Name   string
	server *Server
}

// Database does not connect. Each result has connections of its own, so keep it.
func (s *Server) Database(name string) *Database {
	return &Database{Name: name, server: s, Database: s.pool.Database(func(ctx context.Context) (*pgx.Conn, error) {
		config := s.config.Copy()
		config.Database = name
		if err := s.beforeConnect(ctx, config); err != nil {
			return nil, err
		}
		return pgx.ConnectConfig(ctx, config)
	})}
}

// Outbox binds to the outbox in a schema. It does not connect.
func (d *Database) Outbox(schema string) *DB {
	db := newDB(schema, d.Reset, func(ctx context.Context) (*pgx.Conn, func(), error) { return d.Acquire(ctx, schema) })
	db.lockTimeout = d.server.lockTimeout
	return db
}

// catalog runs statements that name no outbox, and so need no lock to be prepared, as one transaction.
func (d *Database) catalog(ctx context.Context, queue func(*pgx.Batch)) error {
	db, b := d.Outbox(pgschema.Default), &pgx.Batch{}
	b.Queue(`SELECT set_config('lock_timeout', $1, true), set_config('statement_timeout', $2, true), set_config('jit', 'off', true)`,
		millis(db.lockTimeout), millis(timeLeft(ctx)))
	queue(b)
	return db.WithConn(ctx, func(conn *pgx.Conn) error { return db.failed(conn.SendBatch(ctx, b).Close()) })
}

// Survey is what one database can see of the others.
type Survey struct {
	// Commits changes whenever a transaction that wrote has ended, anywhere on the server.
	Commits   string
	Databases []DatabaseState
}

// DatabaseState is one database in a Survey.
type DatabaseState struct {
	OID      uint32
	Name     string
	Template bool
	// Wanted means that someone needs all connections to it closed, as to drop it.
	Wanted bool
	// Writes is the server's count of the rows changed in it. That can be ten
	// seconds late while it is Attended, by a session that is no relay's, and
	// that this role cannot see to have been idle for longer.
	Writes   int64
	Attended bool
}

var databasesSQL, outboxesSQL, stampsSQL = statement("server/databases"), statement("server/outboxes"), statement("server/stamps")

// Survey lists all the server's databases, or else this one alone.
func (d *Database) Survey(ctx context.Context, all bool) (survey Survey, err error) {
	only := d.Name
	if all {
		only = ""
	}
	err = d.catalog(ctx, func(b *pgx.Batch) {
		var s DatabaseState
		oneRow(b.Queue(`SELECT pg_current_snapshot()::text`), &survey.Commits)
		eachRow(b.Queue(databasesSQL, only), []any{&s.OID, &s.Name, &s.Template, &s.Wanted, &s.Writes, &s.Attended},
			func() { survey.Databases = append(survey.Databases, s) })
	})
	return survey, err
}

// Installed is a schema that holds an outbox. One that is dropped and made again is not equal to the old.
type Installed struct {
	Schema                            string
	lanes, sequence, messages, pauses uint32
}

// Installed lists the database's outboxes, whatever their version.
func (d *Database) Installed(ctx context.Context) (all []Installed, err error) {
	err = d.catalog(ctx, func(b *pgx.Batch) {
		var i Installed
		eachRow(b.Queue(outboxesSQL), []any{&i.Schema, &i.lanes, &i.sequence, &i.messages, &i.pauses}, func() { all = append(all, i) })
	})
	return all, err
}

// Stamp tells whether an outbox has moved.
type Stamp struct {
	// LastSeq is as in Poll, or 0 if it is not known.
	LastSeq int64
	// Writes counts other changes to its messages and pauses, up to ten seconds late.
	Writes int64
}

// MostStamps is how many outboxes Stamps should be given at once, since each takes a place in the server's lock table.
const MostStamps = 64

// Stamps fails if someone has locked any of the outboxes' sequences.
func (d *Database) Stamps(ctx context.Context, outboxes []Installed) (stamps []Stamp, err error) {
	var sequences, messages, pauses []uint32
	for _, o := range outboxes {
		sequences, messages, pauses = append(sequences, o.sequence), append(messages, o.messages), append(pauses, o.pauses)
	}
	err = d.catalog(ctx, func(b *pgx.Batch) {
		var s Stamp
		eachRow(b.Queue(stampsSQL, sequences, messages, pauses), []any{&s.LastSeq, &s.Writes}, func() { stamps = append(stamps, s) })
	})
	return stamps, err
}
