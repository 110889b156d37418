package kafka

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/inbox/internal/lanes"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	// tick is how often offsets are committed and paused partitions reviewed.
	tick                        = 100 * time.Millisecond
	commitTimeout, leaveTimeout = 10 * time.Second, 5 * time.Second
)

// member is this process's part in the consumer group. It never stops polling:
// a slow handler or a database outage only pauses partitions.
type member struct {
	pool  *lanes.Pool
	log   *throttledLog
	group string
	leave context.CancelFunc // ends run
	// topicGone stops commits, since a broker before 4.2 would apply an old
	// topic's offsets to a new one of that name.
	topicGone atomic.Bool

	// committing is held from choosing offsets until they are committed, so
	// that no commit follows a partition to its next owner.
	committing sync.Mutex

	mu         sync.Mutex
	partitions map[partitionID]*partition                 // those assigned that have had records
	stopped    map[partitionID]*kgo.ErrDecompressTooLarge // those that the client fetches no more
	failure    error                                      // of the latest fetch that failed
	failedAt   time.Time
}

func (m *member) run(ctx context.Context, client *kgo.Client) {
	var committer sync.WaitGroup
	committer.Go(func() {
		for wait.For(ctx, tick) == nil {
			m.commit(ctx, client, m.owned)
		}
	})
	for ctx.Err() == nil {
		m.poll(ctx, client)
	}
	committer.Wait()

	ctx = context.WithoutCancel(ctx)
	drain(m.owned())
	m.commit(ctx, client, m.owned)
	m.mu.Lock()
	clear(m.partitions)
	m.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, leaveTimeout)
	defer cancel()
	_ = client.LeaveGroupContext(ctx) // or else the session times out
}

func (m *member) poll(ctx context.Context, client *kgo.Client) {
	limited, cancel := context.WithTimeout(ctx, tick)
	defer cancel()
	fetches := client.PollFetches(limited)
	defer client.AllowRebalance()
	fetches.EachPartition(func(f kgo.FetchTopicPartition) {
		if f.Err != nil && !errors.Is(f.Err, limited.Err()) {
			m.fetchFailed(f)
		}
		if len(f.Records) > 0 {
			m.partition(ctx, f).add(f.Records)
		}
	})
	m.reportStopped()
	m.throttle(client)
}

func (m *member) partition(ctx context.Context, f kgo.FetchTopicPartition) *partition {
	m.mu.Lock()
	defer m.mu.Unlock()
	id := partitionID{f.Topic, f.Partition}
	if m.partitions[id] == nil {
		ctx, cancel := context.WithCancel(ctx)
		m.partitions[id] = &partition{id: id, group: m.pool.NewGroup(ctx), cancel: cancel, seenBelow: f.HighWatermark}
	}
	return m.partitions[id]
}

func (m *member) owned() []*partition {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.partitions))
}

// throttle pauses the partitions that hold enough, and resumes all others.
func (m *member) throttle(client *kgo.Client) {
	owned, total := m.owned(), 0
	for _, p := range owned {
		bytes, _ := p.load()
		total += bytes
	}
	pause := map[string][]int32{}
	for _, p := range owned {
		if _, full := p.load(); full || total >= totalBytes {
			pause[p.id.topic] = append(pause[p.id.topic], p.id.number)
		}
	}
	resume := map[string][]int32{}
	for topic, paused := range client.PauseFetchPartitions(pause) {
		for _, number := range paused {
			if !slices.Contains(pause[topic], number) {
				resume[topic] = append(resume[topic], number)
			}
		}
	}
	if len(resume) > 0 {
		client.ResumeFetchPartitions(resume)
	}
}

func (m *member) commit(ctx context.Context, client *kgo.Client, partitions func() []*partition) {
	m.committing.Lock()
	defer m.committing.Unlock()
	var records []*kgo.Record
	counts := map[*partition]int{}
	for _, p := range partitions() {
		if n, last := p.settledPrefix(); n > 0 {
			records, counts[p] = append(records, last), n
		}
	}
	if len(records) == 0 || m.topicGone.Load() {
		return
	}
	// Not cancelled with ctx: an abandoned commit could land after a later one.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), commitTimeout)
	defer cancel()
	if err := client.CommitRecords(ctx, records...); err != nil {
		m.log.warn("cannot commit offsets to Kafka", "error", err)
		if isTopicGone(err) { // a paused partition has no fetch to tell
			m.rejoin(err)
		}
		return
	}
	for p, n := range counts {
		p.committed(n)
	}
}

func (m *member) assigned(_ context.Context, _ *kgo.Client, added map[string][]int32) {
	if len(added) > 0 {
		m.log.Info("consuming from Kafka", "partitions", added)
	}
}

func (m *member) revoked(ctx context.Context, client *kgo.Client, numbers map[string][]int32) {
	if gone := m.release(numbers); len(gone) > 0 {
		m.commit(ctx, client, func() []*partition { return gone })
	}
}

func (m *member) lost(_ context.Context, _ *kgo.Client, numbers map[string][]int32) {
	m.release(numbers)
}

// release gives partitions up, and returns them once nothing of theirs runs.
func (m *member) release(numbers map[string][]int32) []*partition {
	gone := slices.DeleteFunc(m.owned(), func(p *partition) bool { return !slices.Contains(numbers[p.id.topic], p.id.number) })
	drain(gone)
	m.committing.Lock()
	defer m.committing.Unlock()
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range gone {
		delete(m.partitions, p.id)
	}
	maps.DeleteFunc(m.stopped, func(id partitionID, _ *kgo.ErrDecompressTooLarge) bool {
		return slices.Contains(numbers[id.topic], id.number)
	})
	return gone
}

// drain ends the retries too, or a database outage would hold up the whole
// group's rebalance.
func drain(partitions []*partition) {
	for _, p := range partitions {
		p.cancel()
	}
	for _, p := range partitions {
		p.group.Drain()
	}
}
