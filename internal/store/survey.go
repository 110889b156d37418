package store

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

// LaneState is what a survey saw of one lane.
type LaneState struct {
	Floor   Floor         // the one given, lowered if the lane was reopened
	Head    int64         // the first pending seq, or 0
	RetryIn time.Duration // until the first retry is due, if HasRetry
	// HasRetry is whether the lane has a retrying row.
	HasRetry bool
}

// Survey is one look at the outbox, taken in the order of its fields.
type Survey struct {
	// Epoch changes whenever the sequence may have gone back.
	Epoch string
	// LastSeq is the highest seq handed out, committed or not.
	LastSeq int64
	// Writers names the open transactions that have drawn a seq, if asked for.
	Writers []string
	// StillOpen holds those of the Look's passed transactions that have not ended.
	StillOpen []uint64
	Lanes     [Lanes]LaneState
	// Paused comes after the lanes, because a pause raises their generations:
	// one that this misses still stops the claims.
	Paused bool
}

// Look says where a survey starts and what it includes.
type Look struct {
	Floors  [Lanes]Floor
	Passed  []uint64 // as in Request
	Writers bool
}

// The start time is part of it because a restart renames prepared transactions.
const epochSQL = `((SELECT token::text FROM outbox.epoch) || '/' || date_part('epoch', pg_postmaster_start_time())
	|| '/' || pg_relation_filenode('outbox.messages_seq_seq'))`

const sequenceSQL = `
	SELECT coalesce(` + epochSQL + `, ''), CASE WHEN is_called THEN last_value ELSE last_value - 1 END,
	       (SELECT seqcache FROM pg_sequence WHERE seqrelid = 'outbox.messages_seq_seq'::regclass)
	FROM outbox.messages_seq_seq`

// Waits are cut off at a day, which also keeps infinity out of the subtraction.
const lanesSQL = `
	SELECT l.lane, l.generation, l.floor,
	       coalesce((SELECT seq FROM outbox.messages
	                 WHERE destination = $1 AND lane = l.lane AND status = 'pending' AND seq >= l.floor
	                 ORDER BY seq LIMIT 1), 0),
	       (SELECT least(greatest(next_attempt_at, now()), now() + interval '1 day') - now() FROM outbox.messages
	        WHERE destination = $1 AND lane = l.lane AND status = 'retrying'
	        ORDER BY next_attempt_at LIMIT 1)
	FROM (
		SELECT lane, generation, CASE generation - ($3::bigint[])[lane + 1]
			WHEN 0 THEN ($2::bigint[])[lane + 1]
			WHEN 1 THEN least(($2::bigint[])[lane + 1], reopened_seq)
			ELSE 0 END AS floor
		FROM outbox.lanes WHERE destination = $1 AND lane BETWEEN 0 AND 31
	) l`

// Survey finds each lane's first work at or above its floor. It takes no row
// lock and no transaction id.
func (s *Store) Survey(ctx context.Context, look Look) (*Survey, error) {
	var (
		survey Survey
		cache  int64
		found  int
	)
	_, seqs, generations := columns(look.Floors[:])
	err := s.transact(ctx, func(b *pgx.Batch) {
		oneRow(b.Queue(sequenceSQL), &survey.Epoch, &survey.LastSeq, &cache)
		if look.Writers {
			oneRow(b.Queue(writersSQL), &survey.Writers)
		}
		queueStillOpen(b, look.Passed, &survey.StillOpen)
		var lane LaneState
		var retryIn *time.Duration
		eachRow(b.Queue(lanesSQL, s.destination, seqs, generations),
			[]any{&lane.Floor.Lane, &lane.Floor.Generation, &lane.Floor.Seq, &lane.Head, &retryIn},
			func() {
				lane.RetryIn, lane.HasRetry = 0, retryIn != nil
				if lane.HasRetry {
					lane.RetryIn = *retryIn
				}
				survey.Lanes[lane.Floor.Lane] = lane
				found++
			})
		oneRow(b.Queue(`SELECT EXISTS (SELECT FROM outbox.pauses WHERE destination = $1)`, s.destination), &survey.Paused)
	})
	switch {
	case err != nil:
		return nil, err
	case cache != 1:
		return nil, fmt.Errorf("the outbox's sequence has CACHE %d, which breaks key order: "+
			"run ALTER TABLE outbox.messages ALTER seq SET CACHE 1", cache)
	case survey.Epoch == "" || found < Lanes:
		return nil, ErrUnprepared
	}
	return &survey, nil
}

func columns(floors []Floor) (lanes []int, seqs, generations []int64) {
	for _, f := range floors {
		lanes, seqs, generations = append(lanes, f.Lane), append(seqs, f.Seq), append(generations, f.Generation)
	}
	return lanes, seqs, generations
}
