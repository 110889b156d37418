package rules

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// MostReceiptRows keeps a receipt well below a broker's usual limit of 1 MB.
const MostReceiptRows = 10_000

// Receipt lists the rows of one of the broker's transactions.
type Receipt struct {
	Number int64 // one more than the last one's
	Rows   []ReceiptRow
}

// ReceiptRow tells one sending of a row from any other.
type ReceiptRow struct {
	ID            [16]byte
	Seq           int64
	CreatedMicros int64
	Replays       int32
}

// A receipt is stored as its head and its rows, big-endian. Later releases must read it.
type receiptHead struct {
	Format [4]byte
	Number int64
	Rows   uint32
}

var receiptFormat = [4]byte{'o', 'r', 'r', 1}

// Encode returns the receipt as the broker keeps it.
func (r Receipt) Encode() []byte {
	// Only a value of no fixed size could fail.
	encoded, _ := binary.Append(nil, binary.BigEndian, receiptHead{receiptFormat, r.Number, uint32(len(r.Rows))})
	encoded, _ = binary.Append(encoded, binary.BigEndian, r.Rows)
	return encoded
}

func decodeReceipt(encoded []byte) (Receipt, bool) {
	var head receiptHead
	n, err := binary.Decode(encoded, binary.BigEndian, &head)
	if err != nil || head.Format != receiptFormat || len(encoded)-n != int(head.Rows)*binary.Size(ReceiptRow{}) {
		return Receipt{}, false
	}
	r := Receipt{head.Number, make([]ReceiptRow, head.Rows)}
	_, err = binary.Decode(encoded[n:], binary.BigEndian, r.Rows)
	return r, err == nil
}

// Takeover is what a relay has to do before its first transaction.
type Takeover struct {
	Receipt       // the rows to mark, and the number to store
	Missing bool  // the broker has no receipt with this number yet
	Gap     error // says why rows may be sent twice
}

// Reconcile compares the broker's last receipt, nil for none, with the number of
// the last whose rows the database has marked. That is zero in a new outbox.
func Reconcile(last []byte, marked int64) Takeover {
	r, readable := decodeReceipt(last)
	anew := Takeover{Receipt: Receipt{Number: max(1, marked)}, Missing: true}
	switch {
	case marked == 0 && !readable:
	case last == nil:
		anew.Gap = errors.New("the broker has no record of the last transaction: the state topic has lost it, or the transactional id has changed")
	case !readable:
		anew.Gap = errors.New("the broker's record of the last transaction is unreadable: something else writes to the state topic")
	case r.Number < marked:
		anew.Gap = fmt.Errorf("the broker's last record is of transaction %d, but the database has seen %d: "+
			"the state topic has lost records, or another database has the same transactional id", r.Number, marked)
	case r.Number == marked:
		return Takeover{Receipt: Receipt{Number: marked}}
	case r.Number == marked+1, marked == 0: // a new outbox may have the name of one that was dropped
		return Takeover{Receipt: r}
	default:
		return Takeover{Receipt: r, Gap: fmt.Errorf("the broker's last record is of transaction %d, but the database has seen only %d: "+
			"it has lost commits in a failover or a restore, or another database has the same transactional id", r.Number, marked)}
	}
	return anew
}
