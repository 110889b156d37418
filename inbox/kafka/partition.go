package kafka

import (
	"context"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/internal/lanes"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// No record starts further than this past the committed offset. The next
	// owner relies on that to know which records may have been started, so it
	// is not a setting.
	windowRecords = 1000
	// Fetching pauses when this much is unsettled, in one partition or in all.
	partitionBytes, totalBytes = 8 << 20, 64 << 20
)

type partitionID struct {
	topic  string
	number int32
}

// slot is a record's place in the window.
type slot struct {
	offset  int64
	epoch   int32
	settled bool
}

// partition is the state of one assignment of one partition.
type partition struct {
	id     partitionID
	group  *lanes.Group
	cancel context.CancelFunc
	// seenBelow is the log's end at the first fetch. Only a record below it can
	// have been started by an earlier owner of the partition.
	seenBelow int64

	mu       sync.Mutex
	window   []*slot       // given to the lanes, and not committed
	backlog  []*kgo.Record // fetched, and waiting for room in the window
	bytes    int           // of the unsettled records in both
	admitted int64         // to the window, ever
}

func (p *partition) add(records []*kgo.Record) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, r := range records {
		p.bytes += size(r)
	}
	p.backlog = append(p.backlog, records...)
	p.admit()
}

func (p *partition) admit() {
	for ; len(p.backlog) > 0 && len(p.window) < windowRecords; p.admitted++ {
		r := p.backlog[0]
		p.backlog[0], p.backlog = nil, p.backlog[1:]
		s, bytes := &slot{offset: r.Offset, epoch: r.LeaderEpoch}, size(r)
		p.window = append(p.window, s)
		if r.Attrs.IsControl() {
			s.settled, p.bytes = true, p.bytes-bytes
			continue
		}
		m := message(r)
		m.Redelivered = p.admitted < windowRecords && r.Offset < p.seenBelow
		p.group.Add(lanes.Job{Message: m, Keyed: r.Key != nil, Done: func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			s.settled, p.bytes = true, p.bytes-bytes
		}})
	}
}

// settledPrefix returns how many records may be committed, and the last of them.
func (p *partition) settledPrefix() (n int, last *kgo.Record) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for n < len(p.window) && p.window[n].settled {
		n++
	}
	if n == 0 {
		return 0, nil
	}
	s := p.window[n-1]
	return n, &kgo.Record{Topic: p.id.topic, Partition: p.id.number, Offset: s.offset, LeaderEpoch: s.epoch}
}

// committed moves the window on by n records.
func (p *partition) committed(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.window = p.window[n:]
	p.admit()
}

// load returns the unsettled bytes, and whether enough has been fetched for now.
func (p *partition) load() (bytes int, full bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.bytes, p.bytes >= partitionBytes || len(p.backlog) >= windowRecords
}

func size(r *kgo.Record) int {
	bytes := len(r.Key) + len(r.Value)
	for _, h := range r.Headers {
		bytes += len(h.Key) + len(h.Value)
	}
	return bytes
}

// message takes the last of a repeated header, as Java's lastHeader does.
func message(r *kgo.Record) inbox.Message {
	headers := make(map[string]string, len(r.Headers))
	for _, h := range r.Headers {
		if h.Value != nil {
			headers[h.Key] = string(h.Value)
		}
	}
	return inbox.Message{
		ID:          headers[sinks.HeaderID],
		Topic:       r.Topic,
		Key:         string(r.Key),
		Type:        headers["type"],
		ContentType: headers["content-type"],
		Headers:     headers,
		Body:        r.Value,
	}
}
