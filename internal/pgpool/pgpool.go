// Package pgpool shares a budget of connections to one server among its
// databases. pgxpool cannot, since all of its connections lead to the same one.
package pgpool

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgproto3"
)

const (
	// Connecting costs as much as dozens of statements. So while others wait, a database
	// keeps a connection for tenure, unless it leaves it unused for grace.
	tenure, grace = 250 * time.Millisecond, 10 * time.Millisecond
	// The server caches each schema's catalog entries for as long as a connection lasts, and its plans too.
	// Another connection is opened once all have served fewSchemas, and one that has served mostSchemas is closed.
	fewSchemas, mostSchemas = 12, 128

	longestIdle            = time.Minute
	pingAfter, pingTimeout = time.Second, 2500 * time.Millisecond
	closeTimeout           = time.Second
	// A database that has refused a connection is tried by one caller at a time, this far apart.
	// The others wait for the connections that it has, or fail at once if it has none.
	retryAfter = time.Second
)

// Pool is the budget. It is safe for concurrent use.
type Pool struct {
	most int

	mu      sync.Mutex
	open    int // places taken, by connections that are idle, in use or being made
	idle    []*connection
	waiting []*waiter
	timer   *time.Timer
}

// New returns a pool that never has more than this many connections.
func New(most int) *Pool {
	p := &Pool{most: most}
	p.timer = time.AfterFunc(longestIdle, func() { p.change(func() {}) })
	return p
}

// CloseIdle returns once the connections that are not in use are closed.
func (p *Pool) CloseIdle() {
	var idle []*connection
	p.change(func() { idle, p.idle = p.idle, nil })
	for _, c := range idle {
		c.close()
		p.free()
	}
}

// Database is one database's use of a pool.
type Database struct {
	pool *Pool
	dial func(context.Context) (*pgx.Conn, error)

	// The pool's lock guards these.
	live    int // connections
	resets  int
	failure error
	retryAt time.Time
}

// Database does not connect.
func (p *Pool) Database(dial func(context.Context) (*pgx.Conn, error)) *Database {
	return &Database{pool: p, dial: dial}
}

type connection struct {
	*pgx.Conn
	database       *Database
	resets         int
	schemas        map[string]bool
	turn, released time.Time
}

// waiter is given a place, with the idle connection that was in it, if any.
type waiter struct {
	database *Database
	schema   string
	given    chan *connection
}

// Acquire waits its turn for a connection, and prefers one that has served the schema before.
func (d *Database) Acquire(ctx context.Context, schema string) (conn *pgx.Conn, release func(), err error) {
	for {
		if live, failure := d.state(); failure != nil && live == 0 {
			return nil, nil, failure
		}
		c, err := d.pool.await(ctx, &waiter{database: d, schema: schema})
		if err != nil {
			return nil, nil, err
		}
		if c == nil || c.database != d || !c.answers(ctx) {
			c.close()
			c, err = d.connect(ctx)
		}
		if err == nil {
			c.schemas[schema] = true
			return c.Conn, func() { d.pool.release(c) }, nil
		}
		d.pool.free()
		if live, _ := d.state(); live == 0 || ctx.Err() != nil {
			return nil, nil, err
		}
	}
}

// Reserve takes a place for a connection that the caller makes, and ends with Close.
func (p *Pool) Reserve(ctx context.Context) (release func(), err error) {
	c, err := p.await(ctx, &waiter{})
	c.close()
	return p.free, err
}

// state returns how many connections there are, and why it is too soon for another, if it is.
func (d *Database) state() (live int, failure error) {
	d.pool.mu.Lock()
	defer d.pool.mu.Unlock()
	if time.Now().Before(d.retryAt) {
		failure = d.failure
	}
	return d.live, failure
}

func (d *Database) connect(ctx context.Context) (*connection, error) {
	conn, err := d.dial(ctx)
	d.pool.mu.Lock()
	defer d.pool.mu.Unlock()
	if ctx.Err() != context.Canceled {
		d.failure, d.retryAt = err, time.Now().Add(retryAfter)
	}
	if err == nil {
		d.live++
	}
	return &connection{Conn: conn, database: d, resets: d.resets, schemas: map[string]bool{}, turn: time.Now()}, err
}

// Connected reports whether Acquire would find a connection that is open.
func (d *Database) Connected() bool {
	d.pool.mu.Lock()
	defer d.pool.mu.Unlock()
	return slices.ContainsFunc(d.pool.idle, func(c *connection) bool { return c.database == d })
}

// Reset closes the database's idle connections now, and the others when they are released.
func (d *Database) Reset() { d.pool.change(func() { d.resets++ }) }

func (p *Pool) await(ctx context.Context, w *waiter) (*connection, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	w.given = make(chan *connection, 1)
	p.change(func() { p.waiting = append(p.waiting, w) })
	select {
	case c := <-w.given:
		return c, nil
	case <-ctx.Done():
	}
	p.change(func() { p.waiting = slices.DeleteFunc(p.waiting, func(other *waiter) bool { return other == w }) })
	if len(w.given) > 0 {
		p.release(<-w.given)
	}
	return nil, fmt.Errorf("wait for one of the %d connections to the server: %w", p.most, ctx.Err())
}

func (p *Pool) release(c *connection) {
	if c == nil {
		p.free()
		return
	}
	p.change(func() { c.released, p.idle = time.Now(), append(p.idle, c) })
}

func (p *Pool) free() { p.change(func() { p.open-- }) }

// change does something under the lock, then closes the idle connections that are spent, and serves the waiters.
func (p *Pool) change(do func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	do()
	p.idle = slices.DeleteFunc(p.idle, func(c *connection) bool {
		spent := c.spent()
		if spent {
			go func() { c.close(); p.free() }()
		}
		return spent
	})
	first := true
	p.waiting = slices.DeleteFunc(p.waiting, func(w *waiter) bool {
		// One that may not connect keeps no one else waiting.
		refused := w.database != nil && w.database.failure != nil && w.database.live > 0 && time.Now().Before(w.database.retryAt)
		served := p.serve(w, first, refused)
		first = first && (served || refused)
		return served
	})
	switch {
	case len(p.idle) == 0:
	case len(p.waiting) > 0:
		p.timer.Reset(grace / 2)
	default:
		p.timer.Reset(longestIdle - time.Since(p.idle[0].released))
	}
}

// serve gives a waiter a place if it can. One that is not first can only go on with its database's tenure.
func (p *Pool) serve(w *waiter, first, refused bool) bool {
	var best *connection
	for _, c := range p.idle {
		if c.database == w.database && (first || time.Since(c.turn) < tenure) && (best == nil || c.load(w.schema) <= best.load(w.schema)) {
			best = c
		}
	}
	if first && !refused && p.open < p.most && (best == nil || best.load(w.schema) >= fewSchemas) {
		p.open++
		w.give(nil)
		return true
	}
	if first && !refused && best == nil {
		if i := slices.IndexFunc(p.idle, (*connection).mayChangeHands); i >= 0 {
			best = p.idle[i]
		}
	}
	if best == nil {
		return false
	}
	if first {
		best.turn = time.Now()
	}
	p.idle = slices.DeleteFunc(p.idle, func(c *connection) bool { return c == best })
	w.give(best)
	return true
}

func (w *waiter) give(c *connection) {
	if d := w.database; d != nil && d.failure != nil && (c == nil || c.database != d) {
		d.retryAt = time.Now().Add(retryAfter + pingTimeout) // while this one tries
	}
	w.given <- c
}

// load is lowest where the schema's plans are at hand already.
func (c *connection) load(schema string) int {
	if c.schemas[schema] {
		return 0
	}
	return len(c.schemas)
}

func (c *connection) mayChangeHands() bool {
	return time.Since(c.released) >= grace || time.Since(c.turn) >= tenure
}

func (c *connection) spent() bool {
	return c.IsClosed() || c.PgConn().IsBusy() || c.PgConn().TxStatus() != 'I' ||
		c.resets != c.database.resets || len(c.schemas) >= mostSchemas || time.Since(c.released) >= longestIdle
}

func (c *connection) answers(ctx context.Context) bool {
	if time.Since(c.released) < pingAfter {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	return c.Ping(ctx) == nil
}

func (c *connection) close() {
	if c == nil {
		return
	}
	Close(c.Conn)
	c.database.pool.change(func() { c.database.live-- })
}

// Close waits a moment for the server to hang up, since until then it still counts the connection.
func Close(conn *pgx.Conn) {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	raw, err := conn.PgConn().Hijack()
	if err != nil { // it is broken or busy
		_ = conn.Close(ctx)
		select {
		case <-conn.PgConn().CleanupDone():
		case <-ctx.Done():
		}
		return
	}
	_ = raw.Conn.SetDeadline(time.Now().Add(closeTimeout))
	raw.Frontend.Send(&pgproto3.Terminate{})
	if raw.Frontend.Flush() == nil {
		_, _ = io.Copy(io.Discard, raw.Conn)
	}
	_ = raw.Conn.Close()
}
