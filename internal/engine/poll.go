package engine

import (
	"context"
	"errors"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
)

func (d *dispatcher) poll() (*outboxdb.Poll, error) {
	ctx, cancel := context.WithTimeout(d.life.accepting, d.pollLimit)
	defer cancel()
	defer d.monitor.watch("reading the database", d.pollLimit).end()

	d.polled = time.Now()
	poll, err := d.pollFromValidFloors(ctx)
	switch {
	case err == nil:
		d.pollLimit = shortestPollLimit
	case time.Since(d.polled) >= d.pollLimit*9/10:
		d.pollLimit = min(2*d.pollLimit, longestPollLimit)
	}
	d.prepared = err == nil
	return poll, err
}

func (d *dispatcher) pollFromValidFloors(ctx context.Context) (*outboxdb.Poll, error) {
	for {
		if !d.prepared {
			if err := d.db.Prepare(ctx); err != nil {
				return nil, err
			}
		}
		// Reads of pg_locks are spaced, since they pause all locking briefly. A tenant that has just woken knows of new rows.
		withWriters := d.floor.epoch == "" || ((d.floor.lagging() || d.share != nil && len(d.newRows) > 0) && time.Since(d.sawWriter) >= d.spacing())
		poll, err := d.db.Poll(ctx, outboxdb.PollRequest{Floors: d.floor.lanes, Passed: d.floor.passedIDs(), Writers: withWriters})
		if errors.Is(err, outboxdb.ErrUnprepared) && d.prepared {
			// New lanes start again at generation 0, which old floors might match.
			d.prepared = false
			d.floor.forget()
			continue
		}
		if err != nil {
			return nil, err
		}
		if withWriters {
			d.sawWriter = time.Now()
		}
		if poll.LastSeq != d.floor.lastSeq {
			d.sawMove = time.Now()
			d.newRows.raise()
		}
		valid := d.floor.update(poll, withWriters)
		d.sharedFloors.Store(new(d.floor.lanes))
		if valid {
			return poll, d.passSlowWriters(ctx)
		}
		if d.floor.epoch == "" {
			d.prepared = false // which looks for rows that the sequence has fallen behind
			d.monitor.log.Info("the database restarted or its sequence went back; scanning from the start")
		}
	}
}

func (d *dispatcher) passSlowWriters(ctx context.Context) error {
	writers := d.floor.slowWriters()
	if len(writers) == 0 {
		return nil
	}
	ids, err := d.db.Transactions(ctx, writers)
	if err == nil {
		d.floor.pass(ids)
	}
	return err
}
