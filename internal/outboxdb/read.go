package outboxdb

import (
	"errors"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/outboxrelay/outbox-relay/internal/rules"
)

// Cursor is a stretch of one lane's pending rows: those of one hot key, or
// those of all keys that are not hot.
type Cursor struct {
	Lane        int
	Hot         bool
	Key         string // if Hot
	First, Last int64  // seqs
	Rows        int    // how many to read at most
}

// Read says which rows a claim reads first.
type Read struct {
	Cursors []Cursor // the first is served first
	Hot     []string // the keys that have cursors of their own
	// Retries lists the lanes whose due retries come first, and take half of Rows at most.
	Retries []int
	Limits
}

// Look says which rows a claim reads after that. It finds one run.
type Look struct {
	Lanes  []int // all of them claimed
	First  int64
	Skip   []int64  // seqs that the claim has read before
	Except []string // keys
	Limits
}

// Limits holds for every read.
type Limits struct {
	// Passed names the open transactions whose rows may lie below the cursors.
	Passed []uint64
	// LastSeq is the poll's, which the sequence must not have gone back behind.
	LastSeq int64

	// One row alone may exceed Bytes.
	Rows  int
	Bytes int64
	// Largest, unless zero, is the size of the largest row that may be read.
	Largest int64
}

// Found is what a read found.
type Found struct {
	Rows  []rules.Row
	Runs  []Run // by the index of the cursors
	Bytes int64
	Stuck map[rules.Key]rules.Stuck

	MoreRetries bool
	// Wanted means that someone waits for a lane.
	Wanted bool
	// TooLarge means that the first row is over the read's Largest. Stale means that
	// a passed transaction has ended, the sequence went back or a row changed. Either way
	// there are no rows.
	TooLarge, Stale bool
}

// Run is what one cursor found. It has no gap, so no key's
// row is in it without that key's earlier ones.
type Run struct {
	Rows []rules.Row
	More bool // a limit was reached, so more rows may wait
}

var readPendingSQL, readRetriesSQL, readNewSQL = statement("read_pending"), statement("read_retries"), statement("read_new")

// Whoever waits for a lane holds the lock $1, $2: see waitForLane.
var afterReadSQL = `SELECT ` + statement("last_seq") + `,
	CASE WHEN pg_try_advisory_lock_shared($1, $2) THEN NOT pg_advisory_unlock_shared($1, $2) ELSE true END
	FROM outbox.messages_seq_seq`

const readLargeSQL = `
	SELECT r.i, m.payload, m.payload_binary, m.headers::text, m.properties::text
	FROM unnest($1::tid[], $2::bigint[], $3::int[]) r (place, seq, i), outbox.messages m
	WHERE m.ctid = r.place AND m.seq = r.seq`

// reader gathers what a read finds. Rows come with their content only if they are within an
// even share of the bytes, so that no read can be much larger than its limit.
type reader struct {
	Found
	limits    Limits
	lockSpace int32
	columns   []any // into scanned
	share     int64
	full      bool
	lastSeq   int64
	open      []uint64 // those of the passed transactions that have not ended

	from  []int // for each row, the index of its cursor, or -1 for a retry
	large []int // the rows whose content has yet to be read

	scanned struct {
		rules.Row
		place                            pgtype.TID
		id                               pgtype.UUID
		exchange, key, kind, contentType pgtype.Text
		size                             int64
		binary                           []byte
		// These take infinity, as the zero time, where time.Time would fail the lane.
		createdAt, dueAt pgtype.Timestamptz
	}
}

func (db *DB) newReader(limits Limits, runs int) *reader {
	r := &reader{limits: limits, lockSpace: db.lockSpace, share: limits.Bytes / int64(max(limits.Rows, runs, 1)), Found: Found{Runs: make([]Run, runs)}}
	s := &r.scanned
	r.columns = []any{
		&s.place, &s.id, &s.Seq, &s.Lane, &s.Topic, &s.exchange, &s.key, &s.kind, &s.contentType, &s.createdAt, &s.dueAt,
		&s.Expired, &s.Attempts, &s.Pushbacks, &s.Replays, &s.size, &s.Body, &s.binary, &s.RawHeaders, &s.RawProperties,
	}
	return r
}

func (r *reader) queueRead(b *pgx.Batch, destination string, read Read) {
	s, columns := &r.scanned, r.columns
	if lanes := read.Retries; len(lanes) > 0 {
		var routeWait *time.Duration
		var counts [Lanes]int
		most := max(1, read.Rows/2/len(lanes))
		eachRow(b.Queue(readRetriesSQL, destination, r.share, lanes, most), append([]any{&routeWait}, columns...), func() {
			if s.IsRetry, s.AwaitsRoute = true, routeWait != nil; s.AwaitsRoute {
				s.RouteWait = *routeWait
			}
			counts[s.Lane]++
			r.MoreRetries = !r.take(-1) || counts[s.Lane] == most || r.MoreRetries
		})
	}

	n := len(read.Cursors)
	lanes, firsts, lasts, keys, limits := make([]int16, n), make([]int64, n), make([]int64, n), make([]pgtype.Text, n), make([]int32, n)
	for i, c := range read.Cursors {
		lanes[i], firsts[i], lasts[i], keys[i], limits[i] = int16(c.Lane), c.First, c.Last, pgtype.Text{String: c.Key, Valid: c.Hot}, int32(c.Rows)
	}
	var ordinal int
	query := b.Queue(readPendingSQL, destination, r.share, lanes, firsts, lasts, keys, limits, read.Hot)
	eachRow(query, append([]any{&ordinal}, columns...), func() {
		s.IsRetry, s.AwaitsRoute, s.RouteWait = false, false, 0
		limits[ordinal-1]--
		r.Runs[ordinal-1].More = !r.take(ordinal-1) || limits[ordinal-1] == 0
	})
	r.queueChecks(b)
}

func (r *reader) queueLook(b *pgx.Batch, destination string, look Look) {
	query := b.Queue(readNewSQL, destination, r.share, look.Lanes, look.First, ranges(look.Skip), look.Except, look.Rows)
	eachRow(query, r.columns, func() { r.Runs[0].More = !r.take(0) || len(r.Rows) == look.Rows })
	r.queueChecks(b)
}

func (r *reader) queueChecks(b *pgx.Batch) {
	oneRow(b.Queue(afterReadSQL, r.lockSpace, lockLanesWanted), &r.lastSeq, &r.Wanted)
	queueStillOpen(b, r.limits.Passed, &r.open) // after the read: what is open now was open then
}

// take adds the scanned row, unless it or an earlier one did not fit.
func (r *reader) take(cursor int) bool {
	s := &r.scanned
	if len(r.Rows) == 0 && !r.full {
		r.TooLarge = r.limits.Largest != 0 && s.size > r.limits.Largest
		r.full = r.TooLarge
	} else if len(r.Rows) >= r.limits.Rows || r.Bytes+s.size > r.limits.Bytes {
		r.full = true
	}
	if r.full {
		return false
	}
	s.ID, s.Place = s.id.String(), placeOf(s.place)
	s.Exchange, s.Key, s.HasKey, s.Type, s.ContentType = s.exchange.String, s.key.String, s.key.Valid, s.kind.String, s.contentType.String
	s.CreatedAt, s.DueAt = s.createdAt.Time, s.dueAt.Time
	if s.binary != nil {
		s.Body = s.binary
	}
	if s.size > r.share {
		r.large = append(r.large, len(r.Rows))
	}
	if len(r.Rows) == cap(r.Rows) {
		// Rows are wide, and append's small steps would copy them many times.
		r.Rows = slices.Grow(r.Rows, min(max(8, 15*len(r.Rows)), r.limits.Rows-len(r.Rows)))
	}
	r.Rows, r.from, r.Bytes = append(r.Rows, s.Row), append(r.from, cursor), r.Bytes+s.size
	return true
}

func (r *reader) queueLarge(b *pgx.Batch) {
	if len(r.large) == 0 {
		return
	}
	var (
		i int
		s = &r.scanned
	)
	places, seqs := locate(r.Rows, r.large)
	eachRow(b.Queue(readLargeSQL, places, seqs, slices.Clone(r.large)), []any{&i, &s.Body, &s.binary, &s.RawHeaders, &s.RawProperties}, func() {
		if s.binary != nil {
			s.Body = s.binary
		}
		r.Rows[i].Body, r.Rows[i].RawHeaders, r.Rows[i].RawProperties = s.Body, s.RawHeaders, s.RawProperties
		r.large = r.large[1:] // only their number matters from here on
	})
}

// result is for when all that was queued has run.
func (r *reader) result() (Found, error) {
	// The server returns rows cursor by cursor and in order, but SQL does not promise
	// that, and a limit must not cut a run anywhere but at its end.
	for i := 1; i < len(r.Rows); i++ {
		inRun := r.from[i] == r.from[i-1] && r.from[i] >= 0 && r.Rows[i].Lane == r.Rows[i-1].Lane
		if r.from[i] < r.from[i-1] || (inRun && r.Rows[i].Seq < r.Rows[i-1].Seq) {
			return Found{}, errors.New("the database returned a lane's rows out of order")
		}
	}
	if len(r.open) < len(r.limits.Passed) || r.lastSeq < r.limits.LastSeq || len(r.large) > 0 {
		return Found{Stale: true}, nil
	}
	for end, start := 0, 0; start < len(r.Rows); start = end {
		for end < len(r.Rows) && r.from[end] == r.from[start] {
			end++
		}
		if cursor := r.from[start]; cursor >= 0 {
			r.Runs[cursor].Rows = r.Rows[start:end]
		}
	}
	return r.Found, nil
}

func placeOf(tid pgtype.TID) uint64 { return uint64(tid.BlockNumber)<<16 | uint64(tid.OffsetNumber) }

// locate returns where some of the rows were found, and their seqs, which tell
// them from rows that have taken those places since.
func locate(rows []rules.Row, indexes []int) ([]pgtype.TID, []int64) {
	places, seqs := make([]pgtype.TID, len(indexes)), make([]int64, len(indexes))
	for n, i := range indexes {
		place := rows[i].Place
		places[n], seqs[n] = pgtype.TID{BlockNumber: uint32(place >> 16), OffsetNumber: uint16(place & math.MaxUint16), Valid: true}, rows[i].Seq
	}
	return places, seqs
}

// ranges joins neighbouring seqs, which the server then searches by halves.
func ranges(seqs []int64) pgtype.Multirange[pgtype.Range[int64]] {
	joined := pgtype.Multirange[pgtype.Range[int64]]{}
	for _, seq := range slices.Sorted(slices.Values(seqs)) {
		if last := len(joined) - 1; last >= 0 && joined[last].Upper >= seq-1 {
			joined[last].Upper = seq
		} else {
			joined = append(joined, pgtype.Range[int64]{Lower: seq, Upper: seq, LowerType: pgtype.Inclusive, UpperType: pgtype.Inclusive, Valid: true})
		}
	}
	return joined
}
