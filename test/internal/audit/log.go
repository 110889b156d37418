package audit

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"io"
	"slices"
	"sync"
)

// Fate is what a writer knows of its transaction.
type Fate int

// A row that is in doubt, because its transaction is open or the answer to
// COMMIT was lost, may arrive or not.
const (
	InDoubt Fate = iota
	Committed
	RolledBack
)

type write struct {
	id, key string
	digest  [sha256.Size]byte
	fate    Fate
}

// Log is the writers' own record. The zero value is ready for concurrent use.
type Log struct {
	mu     sync.Mutex
	writes []write
}

// Tx is the part of a Log that one transaction wrote.
type Tx struct {
	log    *Log
	places []int
}

// Begin starts the record of a transaction.
func (l *Log) Begin() *Tx { return &Tx{log: l} }

// Add records a row that is about to be inserted; an empty key means none. The
// order of the calls is the order expected of a key, so writers that share a
// key must hold its lock.
func (tx *Tx) Add(id, key string, body []byte) {
	w := write{id: id, key: key, digest: sha256.Sum256(body)}
	tx.log.mu.Lock()
	defer tx.log.mu.Unlock()
	tx.places = append(tx.places, len(tx.log.writes))
	tx.log.writes = append(tx.log.writes, w)
}

// End records how the transaction ended.
func (tx *Tx) End(fate Fate) {
	tx.log.mu.Lock()
	defer tx.log.mu.Unlock()
	for _, place := range tx.places {
		tx.log.writes[place].fate = fate
	}
}

// Len returns how many rows have been recorded, which is the place of the next.
func (l *Log) Len() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.writes)
}

// IDs returns how many rows have each id.
func (l *Log) IDs() map[string]int {
	ids := map[string]int{}
	for _, w := range l.snapshot() {
		ids[w.id]++
	}
	return ids
}

func (l *Log) snapshot() []write {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.writes)
}

// Dump writes a line for each row, in the log's order: id, key and fate.
func (l *Log) Dump(out io.Writer) error {
	buffered := bufio.NewWriter(out)
	fates := [...]string{InDoubt: "in doubt", Committed: "committed", RolledBack: "rolled back"}
	for _, w := range l.snapshot() {
		fmt.Fprintf(buffered, "%s\t%s\t%s\n", w.id, w.key, fates[w.fate])
	}
	return buffered.Flush()
}
