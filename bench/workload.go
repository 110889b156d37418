package main

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	topic    = "bench"
	idPrefix = "00000000-0000-7000-8000-"

	baseSize = 256
	baseKeys = 10_000

	// The odd span keeps bodies from repeating.
	poolSpan    = 4<<20 + 1
	largestBody = 256 << 10
)

// pool is random text that bodies are cut from, so that neither Postgres nor
// Kafka can compress them away.
var pool = func() []byte {
	random := make([]byte, (poolSpan+largestBody)/2+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random)
	return hex.AppendEncode(nil, random)
}()

// workload is a range of numbered messages. A message follows from its number
// alone, in Go and in SQL, so checking one needs no record of what was written.
type workload struct {
	first, count int
	size, keys   int
	keyPrefix    string
}

func messages(count int) workload {
	return workload{count: count, size: baseSize, keys: baseKeys, keyPrefix: "key-"}
}

func (w workload) sized(size int) workload { w.size = size; return w }
func (w workload) keyed(keys int) workload { w.keys = keys; return w }

func (w workload) end() int { return w.first + w.count }

func idOf(n int) string { return fmt.Sprintf("%s%012d", idPrefix, n) }

func numberOf(id string) (int, bool) {
	digits, ours := strings.CutPrefix(id, idPrefix)
	n, err := strconv.Atoi(digits)
	return n, ours && err == nil
}

func (w workload) key(n int) string { return w.keyPrefix + strconv.Itoa(n%w.keys) }

func (w workload) body(n int) []byte {
	at := n * w.size % poolSpan
	return pool[at : at+w.size]
}

// rowsSQL selects the same messages for the numbers from low to high, given the pool.
func (w workload) rowsSQL() string {
	return fmt.Sprintf(`
		SELECT n, ('%s' || lpad(n::text, 12, '0'))::uuid AS id, '%s' || n %% %d AS key,
		       substr(pool, (n * %d %% %d)::int + 1, %[4]d) AS body
		FROM generate_series(low, high) n`, idPrefix, w.keyPrefix, w.keys, w.size, poolSpan)
}

// headers are those that the relay adds, for the peers that publish by themselves.
func (w workload) headers(n int) []sinks.Header {
	digest := sha256.Sum256(w.body(n))
	return []sinks.Header{
		{Name: sinks.HeaderSeq, Value: strconv.Itoa(n + 1)},
		{Name: sinks.HeaderCreatedAt, Value: time.Now().UTC().Format("2006-01-02T15:04:05.000000Z")},
		{Name: sinks.HeaderSHA256, Value: hex.EncodeToString(digest[:])},
	}
}
