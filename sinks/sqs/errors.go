package sqs

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"
	"github.com/aws/smithy-go"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

// code returns the code of SQS's answer, in one of its several spellings.
// An answer of another service, asked for credentials, has none.
func code(err error) string {
	answer, ok := errors.AsType[smithy.APIError](err)
	if !ok {
		return ""
	}
	for e := err; e != nil; e = errors.Unwrap(e) {
		if operation, ok := errors.AsType[*smithy.OperationError](e); ok && operation.ServiceID != "SQS" {
			return ""
		}
	}
	name := strings.TrimPrefix(answer.ErrorCode(), "AWS.SimpleQueueService.")
	return strings.Replace(strings.TrimSuffix(name, "Exception"), "KMS.", "Kms", 1)
}

func codeIs(err error, codes ...string) bool { return slices.Contains(codes, code(err)) }

func missing(err error) bool { return codeIs(err, "QueueDoesNotExist", "NonExistentQueue") }
func denied(err error) bool  { return codeIs(err, "AccessDenied") }

// aboutContent reports whether SQS turned a whole request down for something in it.
func aboutContent(err error) bool {
	return codeIs(err, "BatchRequestTooLong", "InvalidMessageContents", "InvalidParameterValue", "InvalidAttributeValue", "MissingParameter")
}

// requestFailure is the result for each message of a request that failed whole.
func (s *Sink) requestFailure(queue string, err error) sinks.Result {
	result := sinks.Result{Err: fmt.Errorf("queue %.200q: %w", queue, err)}
	switch {
	case errors.Is(err, errQueueName):
		// Not Invalid, since it can be sent once the sink is given one queue.
		return refusal.OfRoute(result.Err)
	case codeIs(err, "RequestThrottled", "Throttling", "OverLimit", "KmsThrottled", "KmsThrottling"):
		result.Outcome = sinks.PushedBack
	case codeIs(err, "InvalidMessageContents"):
		result.Outcome = sinks.Invalid
	case aboutContent(err):
		result.Outcome = sinks.Refused
	case s.queue != "":
		// The only queue's trouble is an outage, and no message's fault.
	case missing(err), denied(err), strings.HasPrefix(code(err), "Kms"):
		return refusal.OfRoute(result.Err)
	}
	return result
}

func entryFailure(entry types.BatchResultErrorEntry) sinks.Result {
	name := aws.ToString(entry.Code)
	result := sinks.Result{Outcome: sinks.Refused, Err: fmt.Errorf("SQS answered %s: %s", name, aws.ToString(entry.Message))}
	if !entry.SenderFault || strings.Contains(name, "Throttl") {
		result.Outcome = sinks.PushedBack
	} else if name == "InvalidMessageContents" {
		result.Outcome = sinks.Invalid
	}
	return result
}
