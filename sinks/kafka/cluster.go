package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	askTimeout   = 7 * time.Second
	askNextAfter = 500 * time.Millisecond

	topicFreshFor   = 30 * time.Second
	problemFreshFor = time.Second
	// remembered is how long a stale entry is kept, to tell a lasting problem from a new one.
	remembered = 10 * time.Minute
	// maxRemembered bounds a cache, since each row may name another topic.
	maxRemembered = 4096

	noLeader = -1
)

var topicName = regexp.MustCompile(`^[a-zA-Z0-9._-]{1,249}$`)

// topic is what the cluster last said about one topic.
type topic struct {
	name    string
	id      [16]byte
	leaders []int32      // by partition
	problem sinks.Result // every message's result, if Err is set

	batchBytes atomic.Int64 // shrinks when the broker finds a batch too large
}

// partitionID includes the topic's id, so that a recreated topic starts clean.
type partitionID struct {
	topic     string
	topicID   [16]byte
	partition int32
}

func newTopic(name string, meta kmsg.MetadataResponseTopic) *topic {
	t := &topic{name: name, id: meta.TopicID, leaders: make([]int32, len(meta.Partitions))}
	t.batchBytes.Store(defaultMaxBytes)
	for _, p := range meta.Partitions {
		if p.Partition >= 0 && int(p.Partition) < len(t.leaders) {
			t.leaders[p.Partition] = p.Leader
		}
	}
	err := errorFor(meta.ErrorCode)
	if err == nil && len(t.leaders) > 0 {
		return t
	}
	t.problem = sinks.Result{Outcome: sinks.PushedBack, Err: fmt.Errorf("topic %q: %w", name, cmp.Or[error](err, kerr.LeaderNotAvailable))}
	switch {
	case errors.Is(err, kerr.InvalidTopicException):
		t.problem.Outcome = sinks.Invalid
	case errors.Is(err, kerr.UnknownTopicOrPartition), err != nil && !isDestinationFault(err):
		t.problem = sinks.Result{Outcome: sinks.Refused, Err: noRoute{t.problem.Err}}
	}
	return t
}

// forbids takes a topic from fetchPermissions.
func forbids(t kmsg.MetadataResponseTopic, operation kmsg.ACLOperation) bool {
	const untold = math.MinInt32
	return t.ErrorCode == kerr.TopicAuthorizationFailed.Code ||
		t.ErrorCode == 0 && t.AuthorizedOperations != untold && t.AuthorizedOperations&(1<<operation) == 0
}

func checkTopicName(name string) error {
	if topicName.MatchString(name) && name != "." && name != ".." {
		return nil
	}
	return fmt.Errorf(`topic %q is not a legal Kafka name: use 1 to 249 ASCII letters, digits, ".", "_" or "-"`, name)
}

// fetchTopics asks the cluster about the named topics, and stores its answers
// in the sink's cache and in found.
func (s *Sink) fetchTopics(ctx context.Context, client *kgo.Client, names []string, found map[string]*topic) error {
	resp, err := fetchMetadata(ctx, client, names, func(req *kmsg.MetadataRequest) { req.AllowAutoTopicCreation = s.createTopics })
	if err != nil {
		return err
	}
	s.seeds.learn(resp.Brokers)
	answers := make(map[string]kmsg.MetadataResponseTopic, len(names))
	for _, meta := range resp.Topics {
		if meta.Topic != nil {
			answers[*meta.Topic] = meta
		}
	}
	for _, name := range names {
		t := newTopic(name, answers[name])
		found[name] = t
		if t.problem.Err != nil {
			s.topics.put(name, t, problemFreshFor)
		} else {
			s.topics.put(name, t, topicFreshFor)
		}
	}
	return nil
}

func fetchMetadata(ctx context.Context, client *kgo.Client, topics []string, adjust func(*kmsg.MetadataRequest)) (*kmsg.MetadataResponse, error) {
	return ask(ctx, client, func(ctx context.Context) (*kmsg.MetadataResponse, error) {
		req := kmsg.NewPtrMetadataRequest()
		adjust(req)
		req.Topics = []kmsg.MetadataRequestTopic{} // nil would ask for every topic
		for _, name := range topics {
			req.Topics = append(req.Topics, kmsg.MetadataRequestTopic{Topic: &name})
		}
		return req.RequestWith(ctx, client)
	})
}

// fetchPermissions is the topics' metadata with what the user may do to them. It creates none.
func fetchPermissions(ctx context.Context, client *kgo.Client, topics []string) (*kmsg.MetadataResponse, error) {
	return fetchMetadata(ctx, client, topics, func(req *kmsg.MetadataRequest) {
		req.AllowAutoTopicCreation, req.IncludeTopicAuthorizedOperations = false, true
	})
}

// fetchSettings returns the named settings by topic, less those that the cluster does not tell.
func fetchSettings(ctx context.Context, client *kgo.Client, topics []string, names ...string) map[string]map[string]string {
	if len(topics) == 0 {
		return nil
	}
	resp, err := ask(ctx, client, func(ctx context.Context) (*kmsg.DescribeConfigsResponse, error) {
		req := kmsg.NewPtrDescribeConfigsRequest()
		for _, topic := range topics {
			req.Resources = append(req.Resources, kmsg.DescribeConfigsRequestResource{
				ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic, ConfigNames: names,
			})
		}
		return req.RequestWith(ctx, client)
	})
	if err != nil {
		return nil
	}
	settings := map[string]map[string]string{}
	for _, resource := range resp.Resources {
		values := map[string]string{}
		for _, config := range resource.Configs {
			if config.Value != nil {
				values[config.Name] = *config.Value
			}
		}
		settings[resource.ResourceName] = values
	}
	return settings
}

// ask returns the first answer to a request that any broker can serve. The
// client takes its brokers in turn, so repeating a failed or slow request
// keeps one dead broker from looking like a dead cluster.
func ask[T any](ctx context.Context, client *kgo.Client, request func(context.Context) (*T, error)) (*T, error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	// A call with little time must still get past a silent broker, more than once.
	deadline, _ := ctx.Deadline()
	nextAfter := min(askNextAfter, time.Until(deadline)/8)

	type answer struct {
		resp *T
		err  error
	}
	tries := len(client.SeedBrokers()) + len(client.DiscoveredBrokers()) + 1
	answers := make(chan answer, tries)
	var firstErr error
	for started, failed := 0, 0; failed < tries; {
		if started < tries {
			started++
			go func() {
				resp, err := request(ctx)
				answers <- answer{resp, err}
			}()
		}
		select {
		case a := <-answers:
			if a.err == nil {
				return a.resp, nil
			}
			failed++
			firstErr = cmp.Or(firstErr, a.err)
		case <-time.After(nextAfter):
		case <-ctx.Done():
			return nil, fmt.Errorf("no answer from Kafka: %w", cmp.Or(firstErr, ctx.Err()))
		}
	}
	return nil, fmt.Errorf("cannot connect to Kafka: %w", firstErr)
}

// expiring is a concurrent map whose entries go stale, and later count as unknown.
type expiring[K comparable, V any] struct {
	mu      sync.Mutex
	entries map[K]expiringEntry[V]
}

type expiringEntry[V any] struct {
	value   V
	staleAt time.Time
}

// get returns the zero value for an unknown key.
func (e *expiring[K, V]) get(key K) (value V, fresh bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if entry, ok := e.entries[key]; ok && time.Since(entry.staleAt) < remembered {
		return entry.value, time.Now().Before(entry.staleAt)
	}
	return value, false
}

func (e *expiring[K, V]) put(key K, value V, freshFor time.Duration) {
	e.mu.Lock()
	defer e.mu.Unlock()
	// Starting afresh costs a few requests, never a wrong outcome.
	if _, known := e.entries[key]; e.entries == nil || !known && len(e.entries) >= maxRemembered {
		e.entries = map[K]expiringEntry[V]{}
	}
	e.entries[key] = expiringEntry[V]{value, time.Now().Add(freshFor)}
}

func (e *expiring[K, V]) delete(key K) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.entries, key)
}
