package kafka

import (
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

// fetchFailed reports an error, and acts on those that the client does not get over.
func (m *member) fetchFailed(f kgo.FetchTopicPartition) {
	if tooLarge, ok := errors.AsType[*kgo.ErrDecompressTooLarge](f.Err); ok {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.stopped[partitionID{f.Topic, f.Partition}] = tooLarge
		return
	}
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
