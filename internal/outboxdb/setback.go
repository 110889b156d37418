package outboxdb

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// setback is a sequence that has gone back behind a destination's unfinished rows.
//
// Writers go on, so the sequence may catch up and hide that newer rows lie ahead
// of older ones. The relay that finds a setback therefore notes it in lane -1,
// where reopened_seq is top, or 0 once it is over, and generation is cut in microseconds.
type setback struct {
	lasts, noted bool
	top          int64     // the highest seq from before
	cut          time.Time // when the last row from before was written
}

var behindSQL, overtakingSQL = statement("hazards/behind"), statement("hazards/overtaking")

var readNoteSQL = `SELECT true, reopened_seq, ` + statement("noted_time") + `
	FROM outbox.lanes WHERE destination = $1 AND lane = -1 AND reopened_seq > 0`

func findSetback(ctx context.Context, send sender, destination string) (s setback, err error) {
	var seesSequence bool
	err = send(ctx, func(b *pgx.Batch) {
		oneRow(b.Queue(`SELECT has_sequence_privilege('outbox.messages_seq_seq', 'SELECT')`), &seesSequence)
		oneRow(b.Queue(readNoteSQL, destination), &s.noted, &s.top, instant{&s.cut})
	})
	if err != nil || !seesSequence {
		s.lasts = s.noted // a reader has only the relay's word
		return s, err
	}
	var top pgtype.Int8
	var cut time.Time
	err = send(ctx, func(b *pgx.Batch) {
		oneRow(b.Queue(behindSQL, destination, pgtype.Int8{Int64: 1, Valid: s.noted}), &top, instant{&cut})
	})
	switch s.lasts = top.Valid; {
	case err != nil:
	case !s.noted:
		s.top, s.cut = top.Int64, cut
	case !s.lasts:
		err = send(ctx, func(b *pgx.Batch) { oneRow(b.Queue(overtakingSQL, destination, s.top, s.cut), &s.lasts) })
	}
	return s, err
}

// note writes only when a setback has begun or ended. The first relay's note stands.
func (q *Queue) note(ctx context.Context, s setback) error {
	if s.lasts == s.noted {
		return nil
	}
	return q.transact(ctx, func(b *pgx.Batch) {
		if s.lasts {
			b.Queue(`INSERT INTO outbox.lanes AS l (destination, lane, reopened_seq, generation) VALUES ($1, -1, $2, $3)
				ON CONFLICT (destination, lane) DO UPDATE SET reopened_seq = $2, generation = $3 WHERE l.reopened_seq = 0`,
				q.destination, s.top, s.cut.UnixMicro())
		} else {
			b.Queue(`UPDATE outbox.lanes SET reopened_seq = 0 WHERE destination = $1 AND lane = -1`, q.destination)
		}
	})
}
