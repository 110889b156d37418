package kafka

import (
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const checkTransactions = "transactions"

// inspectCoordinator only describes an id, since starting a producer would fence a relay.
func (s *Sink) inspectCoordinator(ctx context.Context, client *kgo.Client) sinks.Finding {
	prefix := s.transactionalIDOf("")
	resp, err := ask(ctx, client, func(ctx context.Context) (*kmsg.FindCoordinatorResponse, error) {
		const ofTransactions = 1
		return (&kmsg.FindCoordinatorRequest{CoordinatorType: ofTransactions, CoordinatorKey: prefix}).RequestWith(ctx, client)
	})
	if err == nil {
		err = errorFor(resp.ErrorCode)
	}
	switch {
	case errors.Is(err, kerr.TransactionalIDAuthorizationFailed):
		return failure(checkTransactions, fmt.Sprintf("Allow that with `kafka-acls.sh --add --operation Write --resource-pattern-type prefixed --transactional-id %q`.", prefix),
			"the relay's user may not use the transactional ids that begin with %q", prefix)
	case err != nil:
		return warning(checkTransactions, "A new cluster has one moments later. Otherwise, it needs as many brokers as its transaction.state.log.replication.factor.",
			"the cluster has no coordinator for transactions: %v", err)
	}
	return fine(checkTransactions, "the transactional ids that begin with %q have a coordinator", prefix)
}

func (s *Sink) inspectStateTopic(ctx context.Context, client *kgo.Client) []sinks.Finding {
	name := s.stateTopic
	meta, err := fetchPermissions(ctx, client, []string{name})
	if err != nil || len(meta.Topics) != 1 {
		return []sinks.Finding{failure(checkTransactions, "Look at it with `kafka-topics.sh --describe`.", "no answer about the state topic %q: %v", name, err)}
	}
	t := meta.Topics[0]
	switch err := errorFor(t.ErrorCode); {
	case errors.Is(err, kerr.UnknownTopicOrPartition):
		return []sinks.Finding{warning(checkTransactions, "Unless the relay's user may create topics, run "+stateTopicCommand(name)+".",
			"the state topic %q does not exist; the relay will create it for its first message", name)}
	case forbids(t, kmsg.ACLOperationWrite), forbids(t, kmsg.ACLOperationRead):
		return []sinks.Finding{failure(checkTransactions, "Allow both with `kafka-acls.sh --add --operation Read --operation Write`.",
			"the relay's user may not both read and write the state topic %q", name)}
	case err != nil:
		return []sinks.Finding{failure(checkTransactions, "Look at it with `kafka-topics.sh --describe`.", "the state topic %q: %v", name, err)}
	}
	settings := fetchSettings(ctx, client, []string{name}, settingCleanup, settingMinInSync, settingUnclean)[name]
	kept := fine(checkTransactions, "the state topic %q may be read and written", name)
	if policy, told := settings[settingCleanup]; told && policy != "compact" {
		kept = warning(checkTransactions, "Set cleanup.policy=compact with `kafka-configs.sh --alter`.",
			"the state topic %q has cleanup.policy=%s, so it grows and can lose the record of a last transaction", name, policy)
	}
	return append([]sinks.Finding{kept}, inspectReplicas(t, settings)...)
}
