package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/internal/kafkaauth"
	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	settingMinInSync = "min.insync.replicas"
	settingUnclean   = "unclean.leader.election.enable"
)

var _ sinks.Inspector = (*Sink)(nil)

// Inspect logs in to every broker, and checks that each route's topic exists,
// may be written, and would survive the loss of a broker.
func (s *Sink) Inspect(ctx context.Context, routes []sinks.Route) []sinks.Finding {
	var names []string
	var illegal []sinks.Finding
	for _, r := range routes {
		if err := checkTopicName(r.Topic); err != nil {
			illegal = append(illegal, failure("topic", "Rename it in the writer, and discard the rows that have it.", "%v", err))
		} else {
			names = append(names, r.Topic)
		}
	}
	slices.Sort(names)
	names = slices.Compact(names)

	client, err := kgo.NewClient(s.options...)
	if err != nil {
		return []sinks.Finding{s.loginFailure(err)}
	}
	defer client.Close()
	meta, err := fetchPermissions(ctx, client, names)
	if err != nil {
		return []sinks.Finding{s.loginFailure(err)}
	}

	findings := append(inspectBrokers(ctx, client, meta.Brokers), illegal...)
	topics := slices.DeleteFunc(meta.Topics, func(t kmsg.MetadataResponseTopic) bool { return t.Topic == nil })
	slices.SortFunc(topics, func(a, b kmsg.MetadataResponseTopic) int { return cmp.Compare(*a.Topic, *b.Topic) })
	settings := fetchSettings(ctx, client, names, settingMinInSync, settingUnclean)
	for _, t := range topics {
		access := s.inspectAccess(t)
		findings = append(findings, access)
		if access.Severity == sinks.Fine {
			findings = append(findings, inspectReplicas(t, settings[*t.Topic])...)
		}
	}
	if s.transactionalID != "" {
		findings = append(append(findings, s.inspectCoordinator(ctx, client)), s.inspectStateTopic(ctx, client)...)
	}
	return findings
}

func (s *Sink) loginFailure(err error) sinks.Finding {
	if fix := kafkaauth.Fix(s.mechanism, err); fix != "" {
		return failure("login", fix, "%v", err)
	}
	return failure("login", "Start the brokers, or correct RELAY_KAFKA_BROKERS. The TLS and SASL settings must match the listener's.", "%v", err)
}

// inspectBrokers tries the addresses that the cluster gives for itself, which
// a client uses in place of those it was given.
func inspectBrokers(ctx context.Context, client *kgo.Client, brokers []kmsg.MetadataResponseBroker) []sinks.Finding {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	findings := make([]sinks.Finding, len(brokers))
	slices.SortFunc(brokers, func(a, b kmsg.MetadataResponseBroker) int { return cmp.Compare(a.NodeID, b.NodeID) })
	var wg sync.WaitGroup
	for i, b := range brokers {
		wg.Go(func() {
			addr := addressOf(b)
			findings[i] = fine("login", "Kafka broker %d at %s", b.NodeID, addr)
			if _, err := client.Broker(int(b.NodeID)).Request(ctx, kmsg.NewPtrApiVersionsRequest()); err != nil {
				findings[i] = failure("login", "Start that broker, or set its advertised.listeners to an address that the relay can reach.",
					"Kafka broker %d does not answer at %s, the address that it advertises: %v", b.NodeID, addr, err)
			}
		})
	}
	wg.Wait()
	return findings
}

func (s *Sink) inspectAccess(t kmsg.MetadataResponseTopic) sinks.Finding {
	const (
		create = "Create it with `kafka-topics.sh --create --replication-factor 3 --config min.insync.replicas=2`, or correct the writer's topic."
		allow  = "Allow the relay's user to write to it, with `kafka-acls.sh --add --operation Write`."
	)
	name, err := *t.Topic, kerr.ErrorForCode(t.ErrorCode)
	switch {
	case errors.Is(err, kerr.UnknownTopicOrPartition) && s.createTopics:
		return warning("topic", create, "topic %q does not exist; the relay will ask for one with the broker's defaults", name)
	case errors.Is(err, kerr.UnknownTopicOrPartition):
		return failure("topic", create, "topic %q does not exist", name)
	case forbids(t, kmsg.ACLOperationWrite):
		return failure("topic", allow, "the relay's user may not write to topic %q", name)
	case err != nil:
		return failure("topic", "Look at it with `kafka-topics.sh --describe`.", "topic %q: %v", name, err)
	}
	return fine("topic", "topic %q exists and may be written", name)
}

// inspectReplicas judges a topic by its weakest partition.
func inspectReplicas(t kmsg.MetadataResponseTopic, settings map[string]string) (findings []sinks.Finding) {
	const check, restart = "replication", "Start the brokers that are down. `kafka-topics.sh --describe` shows which they are."
	name, replicas, inSync, leaderless := *t.Topic, math.MaxInt, math.MaxInt, 0
	for _, p := range t.Partitions {
		replicas, inSync = min(replicas, len(p.Replicas)), min(inSync, len(p.ISR))
		if p.Leader == noLeader {
			leaderless++
		}
	}
	minInSync, unknown := strconv.Atoi(settings[settingMinInSync])
	add := func(f sinks.Finding) { findings = append(findings, f) }

	switch {
	case leaderless > 0:
		add(failure(check, restart, "topic %q has no leader for %d of its %d partitions", name, leaderless, len(t.Partitions)))
	case inSync < min(minInSync, replicas):
		add(failure(check, restart, "topic %q has a partition with %d of %d replicas in sync, and needs %d", name, inSync, replicas, minInSync))
	case inSync < replicas:
		add(warning(check, restart, "topic %q has a partition with %d of %d replicas in sync", name, inSync, replicas))
	}

	const setTwo = "Set min.insync.replicas=2 with `kafka-configs.sh --alter`, on a topic with 3 replicas."
	if replicas < 3 {
		add(warning(check, "Give it 3 replicas with `kafka-reassign-partitions.sh`, and set min.insync.replicas=2.",
			"topic %q has replication factor %d, so losing one broker can stop it or lose confirmed messages", name, replicas))
	}
	switch {
	case unknown != nil:
		add(warning(check, "Allow the relay's user DescribeConfigs on it, or look with `kafka-configs.sh --describe --all`.",
			"cannot read min.insync.replicas of topic %q", name))
	case minInSync > replicas:
		add(warning(check, setTwo, "topic %q has min.insync.replicas=%d, above its replication factor of %d: "+
			"brokers either refuse every message or ignore the setting", name, minInSync, replicas))
	case replicas >= 3 && minInSync < 2:
		add(warning(check, setTwo, "topic %q has min.insync.replicas=1, so a confirmed message may be on one broker only", name))
	case replicas >= 3 && minInSync == replicas:
		add(warning(check, setTwo, "topic %q needs all %d replicas in sync, so restarting one broker stops it", name, replicas))
	}
	if settings[settingUnclean] == "true" {
		add(warning(check, "Set unclean.leader.election.enable=false with `kafka-configs.sh --alter`.",
			"topic %q allows unclean leader election, which can lose confirmed messages", name))
	}
	if findings == nil {
		add(fine(check, "topic %q has %d replicas in sync, and min.insync.replicas=%d", name, replicas, minInSync))
	}
	return findings
}

func fine(check, format string, args ...any) sinks.Finding {
	return sinks.Finding{Severity: sinks.Fine, Check: check, Detail: fmt.Sprintf(format, args...)}
}

func warning(check, fix, format string, args ...any) sinks.Finding {
	return sinks.Finding{Severity: sinks.Warning, Check: check, Detail: fmt.Sprintf(format, args...), Fix: fix}
}

func failure(check, fix, format string, args ...any) sinks.Finding {
	return sinks.Finding{Severity: sinks.Failure, Check: check, Detail: fmt.Sprintf(format, args...), Fix: fix}
}
