package outboxdb

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/outboxrelay/outbox-relay/internal/rules"
)

// A destination that is sent in the broker's transactions has one holder, noted in lane -2.
// Each of its claims locks that row first, so only one is open at a time.

// Bid asks for a claim as the destination's holder.
type Bid struct {
	Holder int64 // the relay's own number, not zero
	// Receipts is how many its producer knows of, or -1 without a producer.
	Receipts int64
	// Stale, unless zero, is a time of renewal at which another relay's hold is given up.
	Stale time.Time
}

// Hold is the answer to a Bid. A claim has lanes and rows only if it is Kept.
type Hold struct {
	Won  bool // the row is locked
	Kept bool // and is as the bid expected; if not, TakeOver comes first

	Former    int64 // the holder, or zero if there never was one
	Receipts  int64 // of the broker's transactions whose rows are marked
	RenewedAt time.Time

	Database, Schema string

	claim   *openClaim
	renewed bool
}

// The marks have to outlast a crash before the next transaction replaces their receipt.
const durablySQL = `SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'`

const renewSQL = `UPDATE outbox.lanes SET holder = $2, receipts = $3, renewed_at = clock_timestamp(),
	repeated_at = CASE WHEN $4 THEN clock_timestamp() ELSE repeated_at END WHERE destination = $1 AND lane = -2`

var holdSQL, receiptedSQL = statement("hold"), statement("receipted")

// bid begins the claim's transaction, and adds the holder row if that is missing.
func (c *openClaim) bid(ctx context.Context, r Request) (err error) {
	q, h := c.Queue, &Hold{Schema: c.schema, claim: c}
	c.hold = h
	for range 2 {
		var found bool
		c.transaction, err = q.open(ctx, readCommitted, r.Timeout, func(b *pgx.Batch) {
			b.Queue(markClaimSQL, millis(r.Timeout))
			b.Queue(durablySQL)
			oneRow(b.Queue(holdSQL, q.destination, r.Bid.Holder, r.Bid.Stale),
				&found, &h.Won, &h.Former, &h.Receipts, instant{&h.RenewedAt}, &h.Database)
		})
		if err != nil || found {
			h.Kept = h.Won && h.Former == r.Bid.Holder && h.Receipts == r.Bid.Receipts
			return err
		}
		b := &pgx.Batch{}
		b.Queue(`INSERT INTO outbox.lanes (destination, lane) VALUES ($1, -2) ON CONFLICT DO NOTHING`, q.destination)
		err = c.commit(ctx, b)
		if c.End(ctx); err != nil {
			return err
		}
	}
	return errHolderIgnored
}

var errHolderIgnored = fmt.Errorf("the database ignored the change of the destination's holder: %s", lookForObstacles("lanes"))

// Renew makes the claim's Settle store the number of receipts, and show that the holder is at work.
func (h *Hold) Renew(receipts int64) { h.Receipts, h.renewed = receipts, true }

func (h *Hold) queueRenewal(b *pgx.Batch) {
	if h != nil && h.renewed {
		b.Queue(renewSQL, h.claim.destination, h.Former, h.Receipts, false)
	}
}

// TakeOver marks the rows of a receipt, makes the bidder the holder and commits. It returns how many rows it marked.
// With repeats it notes that rows may go twice. Success shows that the claim has lasted until now.
func (h *Hold) TakeOver(ctx context.Context, holder int64, receipt rules.Receipt, repeats, deleteSent bool) (int, error) {
	c, b, renewed := h.claim, &pgx.Batch{}, 0
	var (
		ids           [][16]byte
		seqs, created []int64
		replays       []int32
		sent          rules.Batch
		indexes       []int
		place         pgtype.TID
		seq           int64
	)
	for _, r := range receipt.Rows {
		ids, seqs, created, replays = append(ids, r.ID), append(seqs, r.Seq), append(created, r.CreatedMicros), append(replays, r.Replays)
	}
	eachRow(b.Queue(receiptedSQL, c.destination, ids, seqs, created, replays), []any{&place, &seq}, func() {
		indexes = append(indexes, len(sent.Rows))
		sent.Rows, sent.Verdicts = append(sent.Rows, rules.Row{Seq: seq, Place: placeOf(place)}), append(sent.Verdicts, rules.Verdict{Status: rules.Sent})
	})
	countRows(b.Queue(renewSQL, c.destination, holder, receipt.Number, repeats), &renewed)
	if err := c.send(ctx, b); err != nil {
		return 0, err
	}
	marked, err := c.store(ctx, &sent, indexes, deleteSent)
	switch {
	case err != nil:
		return 0, err
	case marked < len(indexes):
		return 0, ignoredChange(len(indexes)-marked, len(indexes))
	case renewed != 1:
		return 0, errHolderIgnored
	}
	return marked, c.commit(ctx, &pgx.Batch{})
}

const repeatedSQL = `SELECT repeated_at FROM outbox.lanes WHERE destination = $1 AND lane = -2 AND repeated_at IS NOT NULL`
