package kafka

import (
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// isLoginFault reports whether the error is about the relay's user, whatever it sends.
func isLoginFault(err error) bool {
	return isAny(err, kerr.ClusterAuthorizationFailed, kerr.SaslAuthenticationFailed)
}

// isProducerFault reports whether the error ends a transactional producer, whatever it sends.
func isProducerFault(err error) bool {
	return isLoginFault(err) || isAny(err, kgo.ErrClientClosed, kerr.TransactionalIDAuthorizationFailed,
		kerr.ProducerFenced, kerr.InvalidProducerEpoch, kerr.InvalidProducerIDMapping, kerr.UnknownProducerID, kerr.OutOfOrderSequenceNumber,
		kerr.InvalidTxnState, kerr.TransactionAbortable, kerr.ConcurrentTransactions, kerr.OperationNotAttempted)
}

// isDestinationFault reports whether the error is no message's fault: Kafka calls
// it retriable, or it is about the login or the request as a whole. Event Hubs
// answers POLICY_VIOLATION when it is busy.
func isDestinationFault(err error) bool {
	return kerr.IsRetriable(err) || isLoginFault(err) ||
		isAny(err, kerr.PolicyViolation, kerr.InvalidRequiredAcks, kerr.UnsupportedVersion)
}

// errorFor returns nil for the code 0. It keeps the number of a code that the
// client does not know.
func errorFor(code int16) error {
	if known := kerr.TypedErrorForCode(code); known != nil && known.Code != code {
		return fmt.Errorf("error code %d: %w", code, known)
	}
	return kerr.ErrorForCode(code)
}

// explain adds the broker's own words, if it gave any, to an error code.
func explain(err error, words *string) error {
	if err == nil || words == nil || *words == "" {
		return err
	}
	return fmt.Errorf("%w (%s)", err, *words)
}

// noRoute marks a refusal as the whole topic's, and keeps its text.
type noRoute struct{ error }

func (e noRoute) Unwrap() []error { return []error{e.error, sinks.ErrNoRoute} }

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}
