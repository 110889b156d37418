package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/url"
	"time"

	"github.com/google/uuid"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/internal/transactional"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// takeOverAfter is how long rows must wait for another relay that holds the destination and has no claim open.
const takeOverAfter = time.Second

// holder sends each row exactly once, through a sink with transactions. It has one
// worker, whose claims are one transaction each in the database and in the broker.
//
// A producer commits only while the database counts as many receipts as it does, so at most the last
// transaction is unmarked. A new one fences the last and marks the rows of its receipt first.
// Fencing alone keeps rows from going twice. The hold keeps two relays from fencing each other for ever.
type holder struct {
	open        transactional.Open
	number      int64
	shard       string
	destination string

	producer transactional.Producer // or nil
	receipts int64                  // that it knows of

	mostRows int   // in a receipt; halved when the broker finds one too large
	gap      error // that the database has yet to note

	// Another relay's last renewal, and since when rows have waited without a newer one.
	rivalRenewed, waitingSince time.Time
}

// newHolder returns nil for an ordinary sink.
func newHolder(c Config) *holder {
	open := transactional.Of(c.Sink)
	if open == nil {
		return nil
	}
	return &holder{open: open, number: rand.Int64() | 1, shard: c.shard, destination: c.Destination, mostRows: rules.MostReceiptRows}
}

func (h *holder) bid() *outboxdb.Bid {
	if h == nil {
		return nil
	}
	bid := &outboxdb.Bid{Holder: h.number, Receipts: -1}
	if h.producer != nil && !h.producer.Lost() {
		bid.Receipts = h.receipts
	}
	if time.Since(h.waitingSince) >= takeOverAfter {
		bid.Stale = h.rivalRenewed
	}
	return bid
}

// fit cuts a batch down to what a receipt can list.
func (h *holder) fit(rows int) int {
	if h == nil {
		return rows
	}
	return min(rows, h.mostRows)
}

// stopWaiting is for when no row waits.
func (h *holder) stopWaiting() {
	if h != nil {
		h.rivalRenewed = time.Time{}
	}
}

func (h *holder) close() {
	if h != nil && h.producer != nil {
		h.producer.Close()
		h.producer = nil
	}
}

// name is the same whether a relay serves one outbox or many.
func (h *holder) name(hold *outboxdb.Hold) string {
	name := url.PathEscape(hold.Database) + "/" + url.PathEscape(hold.Schema) + "/" + url.PathEscape(h.destination)
	if h.shard != "" {
		return url.PathEscape(h.shard) + "/" + name
	}
	return name
}

// contend deals with a claim whose bid has not been kept.
func (w *worker) contend(ctx context.Context, hold *outboxdb.Hold) {
	h := w.holder
	if w.outbid = !hold.Won; w.outbid {
		if !hold.RenewedAt.Equal(h.rivalRenewed) {
			h.rivalRenewed, h.waitingSince = hold.RenewedAt, time.Now()
		}
		return
	}
	h.close()
	h.stopWaiting()
	if err := w.takeOver(ctx, hold); err != nil {
		h.close()
		w.err = fmt.Errorf("take over the broker's transactions: %w", err)
	}
	w.tookOver = w.err == nil
}

func (w *worker) takeOver(ctx context.Context, hold *outboxdb.Hold) (err error) {
	h, name := w.holder, w.holder.name(hold)
	openCtx, cancel := context.WithDeadline(w.life.accepting, w.start.Add(w.claimTimeout/2))
	defer cancel()
	var last []byte
	if h.producer, last, err = h.open(openCtx, name, w.claimTimeout); err != nil {
		return err
	}
	plan := rules.Reconcile(last, hold.Receipts)
	// From here on the broker has a receipt, so its absence always means that it was lost.
	if plan.Missing {
		w.reportGap(name, plan.Gap) // while the evidence lasts
		h.gap = cmp.Or(plan.Gap, h.gap)
		if err := h.producer.Record(openCtx, plan.Encode()); err != nil {
			return err
		}
	}
	marked, err := hold.TakeOver(ctx, h.number, plan.Receipt, plan.Gap != nil || h.gap != nil, w.deleteSent)
	if outboxdb.IsLockTimeout(err) {
		return fmt.Errorf("another transaction has locked a row that was sent, and nothing more can go until that ends: %w", err)
	} else if err != nil {
		return fmt.Errorf("mark the rows of the last one: %w", err)
	}
	if !plan.Missing {
		w.reportGap(name, plan.Gap) // only now, since a claim that had ended would have seen an old count
	}
	h.receipts, h.gap = plan.Number, nil
	w.monitor.update(func(s *State) {
		s.Takeovers++
		s.Settled[rules.Sent] += uint64(marked)
	})
	if hold.Former != h.number || marked > 0 {
		w.monitor.log.Info("took over the broker's transactions", "producer", name, "committed_but_unmarked", marked)
	}
	return nil
}

func (w *worker) reportGap(name string, gap error) {
	if gap != nil {
		w.monitor.update(func(s *State) { s.ReceiptGaps++ })
		w.monitor.log.Error("messages may be sent twice, though none is lost", "producer", name, "error", gap)
	}
}

// transact sends the batch's first wave as one transaction. That is all of its rows that can go.
func (w *worker) transact(ctx context.Context) error {
	h, hold, confirms := w.holder, w.claim.Hold, make(chan *wave, 1)
	if rows := w.batch.Wave(); len(rows) > 0 {
		if err := w.launch(ctx, rows, confirms); err != nil {
			return err
		}
		wave := <-confirms
		for _, result := range wave.published {
			if result.Outcome == sinks.Confirmed {
				h.receipts = hold.Receipts + 1
			}
		}
		// A holder that cannot send does not renew, so that another relay gets to try.
		if err := w.land(ctx, wave); err != nil {
			if errors.Is(err, transactional.ErrReceiptTooLarge) {
				h.mostRows = max(1, len(rows)/2)
			}
			return err
		}
	}
	hold.Renew(h.receipts)
	return nil
}

// commit is the publish of a holder's wave.
func (w *worker) commit(ctx context.Context, wave *wave, messages []sinks.Message) []sinks.Result {
	return w.holder.producer.Commit(ctx, messages, func(indexes []int) []byte {
		receipt := rules.Receipt{Number: w.claim.Hold.Receipts + 1, Rows: make([]rules.ReceiptRow, len(indexes))}
		for n, m := range indexes {
			row := &w.batch.Rows[wave.rows[wave.sent[m]]]
			receipt.Rows[n] = rules.ReceiptRow{ID: uuid.MustParse(row.ID), Seq: row.Seq, CreatedMicros: row.CreatedAt.UnixMicro(), Replays: int32(row.Replays)}
		}
		return receipt.Encode()
	})
}
