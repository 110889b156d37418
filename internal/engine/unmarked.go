package engine

import "github.com/outboxrelay/outbox-relay/internal/rules"

// unmarked holds, by seq, a lane's rows that the broker confirmed
// but the database did not mark. The next claim marks them without sending them
// again, so a database that takes no writes causes no storm of duplicates.
type unmarked map[int64]sending

// sending tells a row from one that took its seq, and from its own replay.
type sending struct {
	id      string
	replays int
}

func sendingOf(row *rules.Row) sending { return sending{row.ID, row.Replays} }

// remember keeps the unmarked rows up to date. Forgetting one costs a duplicate
// and nothing more.
func (w *worker) remember(settled bool) {
	for _, floor := range w.request.Floors {
		if lane := floor.Lane; (settled && !has(w.behind|w.unfinished, lane)) || len(w.unmarked[lane]) > 2*w.batchSize {
			w.unmarked[lane] = nil
		}
	}
	for i, verdict := range w.batch.Verdicts {
		switch row := &w.batch.Rows[i]; {
		case verdict.Status != rules.Sent:
		case settled:
			delete(w.unmarked[row.Lane], row.Seq)
		case w.unmarked[row.Lane] == nil:
			w.unmarked[row.Lane] = unmarked{row.Seq: sendingOf(row)}
		default:
			w.unmarked[row.Lane][row.Seq] = sendingOf(row)
		}
	}
}
