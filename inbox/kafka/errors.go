package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/feed"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// fetchFailed reports an error, and acts on those that the client does not get over.
func (m *member) fetchFailed(f kgo.FetchTopicPartition) {
	if tooLarge, ok := errors.AsType[*kgo.ErrDecompressTooLarge](f.Err); ok {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.stopped[partitionID{f.Topic, f.Partition}] = tooLarge
		return
	}
	m.mu.Lock()
	m.failure, m.failedAt = fmt.Errorf("topic %q: %w", f.Topic, f.Err), time.Now()
	m.mu.Unlock()
	const text = "cannot consume from Kafka; trying again"
	if m.log.isDue([2]string{text, f.Topic}) {
		m.log.Warn(text, "topic", f.Topic, "partition", f.Partition, "error", f.Err)
	}
	// The client does wait for a topic that it has yet to see.
	hadRecords := slices.ContainsFunc(m.owned(), func(p *partition) bool { return p.id.topic == f.Topic })
	if isTopicGone(f.Err) && (hadRecords || !errors.Is(f.Err, kerr.UnknownTopicOrPartition)) {
		m.rejoin(f.Err)
	}
}

func isTopicGone(err error) bool {
	return errors.Is(err, kerr.UnknownTopicID) || errors.Is(err, kerr.InconsistentTopicID) || errors.Is(err, kerr.UnknownTopicOrPartition)
}

func (m *member) rejoin(cause error) {
	m.log.warn("a Kafka topic may have been deleted; joining the group afresh", "error", cause)
	m.topicGone.Store(true)
	m.leave()
}

// reportStopped repeats what the client says only once.
func (m *member) reportStopped() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for id, batch := range m.stopped {
		if m.log.isDue(id) {
			m.log.Error("a Kafka partition is stopped at a batch that is too large to decompress",
				"topic", id.topic, "partition", id.number, "offset", batch.Offset, "remedy", fmt.Sprintf(
					"raise kgo.MaxDecompressBatchBytes in Config.Options; or, to lose the batch, stop the group and run "+
						"kafka-consumer-groups.sh --group %s --topic %s:%d --reset-offsets --to-offset %d --execute",
					m.group, id.topic, id.number, batch.NextOffset))
		}
	}
}

const (
	reportInterval, pingTimeout = 2 * time.Second, 5 * time.Second
	// failureLife is longer than the client takes to repeat an error that lasts.
	failureLife = 15 * time.Second
)

// report keeps telling a receiver whether everything can be read.
func (m *member) report(ctx context.Context, client *kgo.Client, receiver feed.Receiver) {
	for ; ctx.Err() == nil; _ = wait.For(ctx, reportInterval) {
		limited, cancel := context.WithTimeout(ctx, pingTimeout)
		err := client.Ping(limited)
		cancel()
		m.mu.Lock()
		if err == nil && time.Since(m.failedAt) < failureLife {
			err = m.failure
		}
		for id, batch := range m.stopped {
			err = fmt.Errorf("partition %d of %q is stopped: %w", id.number, id.topic, batch)
		}
		m.mu.Unlock()
		receiver.NoteSource(err)
	}
}
