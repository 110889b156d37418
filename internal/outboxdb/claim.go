package outboxdb

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/rules"
)

// Request asks for some lanes, and for their first rows.
type Request struct {
	Epoch  string
	Floors []Floor // the lanes, with the generations that the cursors rely on
	// Timeout is when the server, or else another relay, ends the claim.
	Timeout time.Duration
	Bid     *Bid // only where the broker has transactions
	Read
}

// Claim is an open transaction that holds lanes, with their first rows.
type Claim struct {
	Lanes uint32    // those locked, as a bit set
	Now   time.Time // by the database's clock
	Hold  *Hold     // if the request had a bid
	Found
	Tx
}

// Tx is what can be done with a claim.
type Tx interface {
	// Look reads more rows of the claim's lanes.
	Look(ctx context.Context, look Look) (Found, error)
	// Settle stores the batch's verdicts and commits. With deleteSent it
	// removes confirmed rows instead of marking them.
	Settle(ctx context.Context, batch *rules.Batch, deleteSent bool) error
	// End gives the lanes back. Whatever was not settled stays as it was.
	End(ctx context.Context)
}

type openClaim struct {
	*Queue
	*transaction
	hold       *Hold
	stuckLanes uint32 // with a retrying, held or dead row
}

// The server's idle timeout misses a backend that is stuck sending to a frozen
// relay. The TCP timeout ends that one, and where a socket or a pooler hides
// it, another relay finds the claim by this name: see EndOverdue.
const markClaimSQL = `
	SELECT ` + giveWay + `, set_config('tcp_user_timeout', $1, true),
	       set_config('application_name', '` + applicationName + ` claim ' || $1, true)`

var lockLanesSQL, stuckLanesSQL = statement("lock_lanes"), statement("stuck_lanes")

// Claim locks those of the lanes that are free and reads from them. Unless it
// fails, the caller must call End.
func (q *Queue) Claim(ctx context.Context, r Request) (*Claim, error) {
	var (
		c      = &openClaim{Queue: q}
		claim  = &Claim{Tx: c}
		reader = q.newReader(r.Limits, len(r.Cursors))
		locked []int
		err    error
	)
	lanes, _, generations := columns(r.Floors)
	lockAndRead := func(b *pgx.Batch) {
		oneRow(b.Queue(lockLanesSQL, q.destination, lanes, generations, r.Epoch), &locked, &claim.Now)
		// Later statements than the lock, so that they see all that the lanes' last holder did.
		reader.queueRead(b, q.destination, r.Read)
		oneRow(b.Queue(stuckLanesSQL, q.destination), &c.stuckLanes)
	}
	if r.Bid == nil {
		c.transaction, err = q.open(ctx, readCommitted, r.Timeout, func(b *pgx.Batch) {
			b.Queue(markClaimSQL, millis(r.Timeout))
			lockAndRead(b)
		})
	} else if err = c.bid(ctx, r); err == nil {
		if claim.Hold = c.hold; !c.hold.Kept {
			return claim, nil
		}
		b := &pgx.Batch{}
		lockAndRead(b)
		if err = c.send(ctx, b); err != nil {
			c.End(ctx)
		}
	}
	if err != nil {
		return nil, err
	}
	for _, lane := range locked {
		claim.Lanes |= 1 << lane
	}
	if claim.Found, err = c.complete(ctx, reader); err != nil {
		c.End(ctx)
		return nil, err
	}
	return claim, nil
}

// Where it can, it runs without the settings of a transaction, which would cost more than it does.
const anyFreeSQL = `SELECT EXISTS (SELECT FROM outbox.lanes WHERE destination = $1 AND lane >= 0 FOR KEY SHARE SKIP LOCKED)`

// AnyFree reports whether some lane is in no claim.
func (q *Queue) AnyFree(ctx context.Context) (free bool, err error) {
	if q.lockTimeout != 0 {
		err = q.transact(ctx, func(b *pgx.Batch) { oneRow(b.Queue(anyFreeSQL, q.destination), &free) })
	} else {
		err = q.WithConn(ctx, func(conn *pgx.Conn) error { return conn.QueryRow(ctx, q.bind(anyFreeSQL), q.destination).Scan(&free) })
	}
	return free, err
}

// waitForLane locks a lane, and first asks the claims that stay for more rows to
// end. If they miss that, they end within their own time.
func (db *DB) waitForLane(b *pgx.Batch, destination string, lane int) {
	b.Queue(`SET LOCAL lock_timeout TO DEFAULT`)
	b.Queue(`SELECT pg_try_advisory_xact_lock($1, $2)`, db.lockSpace, lockLanesWanted)
	b.Queue(`SELECT FROM outbox.lanes WHERE destination = $1 AND lane = $2 FOR UPDATE`, destination, lane)
}

// Look implements Tx.
func (c *openClaim) Look(ctx context.Context, look Look) (Found, error) {
	reader, b := c.newReader(look.Limits, 1), &pgx.Batch{}
	reader.queueLook(b, c.destination, look)
	if err := c.send(ctx, b); err != nil {
		return Found{}, err
	}
	return c.complete(ctx, reader)
}

// complete takes a second round trip where a read needs one: for large rows,
// and for what holds its keys.
func (c *openClaim) complete(ctx context.Context, r *reader) (Found, error) {
	b := &pgx.Batch{}
	r.queueLarge(b)
	if keys := keysOf(r.Rows, c.stuckLanes); len(keys) > 0 {
		r.Stuck = c.queueStuck(b, keys)
	}
	if b.Len() > 0 {
		if err := c.send(ctx, b); err != nil {
			return Found{}, err
		}
	}
	return r.result()
}
