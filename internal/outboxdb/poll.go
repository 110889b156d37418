package outboxdb

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// ErrUnprepared means that the lanes or the epoch token are missing, as after
// a crash. Call Prepare.
var ErrUnprepared = errors.New("the outbox needs preparing")

// Floor says that no row of a lane below Seq is pending, for as long as the
// lane stays in this generation and the database in its epoch.
type Floor struct {
	Lane       int
	Seq        int64
	Generation int64
}

// LaneState is what a poll saw of one lane.
type LaneState struct {
	Floor   Floor         // the one given, lowered if the lane was reopened
	Head    int64         // the first pending seq, or 0
	RetryIn time.Duration // until the first retry is due, if HasRetry
	// HasRetry is whether the lane has a retrying row.
	HasRetry bool
}

// Poll is what one read found in the outbox, taken in the order of its fields.
type Poll struct {
	// Writes is as in a Stamp, for an outbox that shares its server's connections.
	Writes int64
	// Epoch changes whenever the sequence may have gone back.
	Epoch string
	// LastSeq is the highest seq handed out, committed or not.
	LastSeq int64
	// Writers names the open transactions that have drawn a seq, if asked for.
	Writers []string
	// StillOpen holds those of the request's passed transactions that have not ended.
	StillOpen []uint64
	Lanes     [Lanes]LaneState
	// Paused comes after the lanes, because a pause raises their generations:
	// one that this misses still stops the claims.
	Paused bool
}

// PollRequest says where a poll starts and what it includes.
type PollRequest struct {
	Floors  [Lanes]Floor
	Passed  []uint64 // as in Request
	Writers bool
}

const sequenceSQL = `SELECT coalesce(%s, ''), %s, ` + signsSQL + ` FROM outbox.messages_seq_seq`

// nextval keeps this lock to the end of the top transaction. A prepared
// transaction has no pid, but keeps its virtual id.
const writersSQL = `
	SELECT coalesce(array_agg(virtualtransaction), '{}') FROM pg_locks
	WHERE relation = 'outbox.messages_seq_seq'::regclass AND mode = 'RowExclusiveLock'
	  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`

var pollSequenceSQL, pollLanesSQL = fmt.Sprintf(sequenceSQL, statement("epoch"), statement("last_seq")), statement("poll_lanes")

var writesSQL = `SELECT ` + statement("writes") + ` FROM (SELECT 'outbox.messages'::regclass, 'outbox.pauses'::regclass) o (messages, pauses)`

// Poll finds each lane's first work at or above its floor. It takes no row
// lock and no transaction id.
func (q *Queue) Poll(ctx context.Context, r PollRequest) (*Poll, error) {
	for {
		if poll, err := q.tryPoll(ctx, r); !IsLockTimeout(err) || q.lockTimeout != 0 || ctx.Err() != nil {
			return poll, err
		}
	}
}

// A TRUNCATE or a migration may lock the tables in another order than we do.
// After a second, the server would end that deadlock at their cost.
const giveWay = `set_config('lock_timeout', '500ms', true)`

func (q *Queue) tryPoll(ctx context.Context, r PollRequest) (*Poll, error) {
	var (
		poll  Poll
		signs signs
		found int
	)
	_, seqs, generations := columns(r.Floors[:])
	err := q.transact(ctx, func(b *pgx.Batch) {
		if q.lockTimeout == 0 {
			b.Queue(`SELECT ` + giveWay)
		} else {
			oneRow(b.Queue(writesSQL), &poll.Writes)
		}
		oneRow(b.Queue(pollSequenceSQL), &poll.Epoch, &poll.LastSeq, &signs.oddSequence, &signs.rowSecurity)
		if r.Writers {
			oneRow(b.Queue(writersSQL), &poll.Writers)
		}
		queueStillOpen(b, r.Passed, &poll.StillOpen)
		var lane LaneState
		var retryIn *time.Duration
		var beyond bool
		eachRow(b.Queue(pollLanesSQL, q.destination, seqs, generations),
			[]any{&lane.Floor.Lane, &lane.Floor.Generation, &lane.Floor.Seq, &lane.Head, &retryIn, &beyond},
			func() {
				lane.RetryIn, lane.HasRetry = 0, retryIn != nil
				if lane.HasRetry {
					lane.RetryIn = *retryIn
				}
				poll.Lanes[lane.Floor.Lane] = lane
				signs.rowsBeyond = signs.rowsBeyond || beyond
				found++
			})
		oneRow(b.Queue(`SELECT EXISTS (SELECT FROM outbox.pauses WHERE destination = $1)`, q.destination), &poll.Paused)
	})
	if err == nil {
		err = q.follow(ctx, signs)
	}
	switch {
	case err != nil:
		return nil, err
	case poll.Epoch == "" || found < Lanes:
		return nil, ErrUnprepared
	}
	return &poll, nil
}

// A snapshot lists open top-level transactions only, so this leaves out savepoints.
const transactionsSQL = `
	SELECT virtualtransaction, x::text::bigint FROM pg_locks, pg_snapshot_xip(pg_current_snapshot()) x
	WHERE virtualtransaction = ANY ($1::text[]) AND transactionid = x::xid AND mode = 'ExclusiveLock' AND granted`

// Transactions returns the transaction ids of those writers that are open and
// older than some finished transaction.
func (q *Queue) Transactions(ctx context.Context, writers []string) (map[string]uint64, error) {
	ids := map[string]uint64{}
	return ids, q.transact(ctx, func(b *pgx.Batch) {
		var writer string
		var id uint64
		eachRow(b.Queue(transactionsSQL, writers), []any{&writer, &id}, func() { ids[writer] = id })
	})
}

func queueStillOpen(b *pgx.Batch, ids []uint64, open *[]uint64) {
	if len(ids) > 0 {
		oneRow(b.Queue(`SELECT ARRAY(SELECT x::text::bigint FROM pg_snapshot_xip(pg_current_snapshot()) x
			WHERE x::text::bigint = ANY ($1::bigint[]))`, ids), open)
	}
}

func columns(floors []Floor) (lanes []int, seqs, generations []int64) {
	for _, f := range floors {
		lanes, seqs, generations = append(lanes, f.Lane), append(seqs, f.Seq), append(generations, f.Generation)
	}
	return lanes, seqs, generations
}
