package sqs

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"
	"github.com/aws/smithy-go"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

// answer is what SQS said of a request or of one entry.
type answer struct {
	code   string
	status int // HTTP's
}

// answerOf is empty when SQS did not answer, as when another service refused credentials.
func answerOf(err error) (a answer) {
	for e := err; e != nil; e = errors.Unwrap(e) {
		if operation, ok := errors.AsType[*smithy.OperationError](e); ok && operation.ServiceID != "SQS" {
			return a
		}
	}
	if e, ok := errors.AsType[smithy.APIError](err); ok {
		a.code = plainCode(e.ErrorCode())
	}
	if e, ok := errors.AsType[*awshttp.ResponseError](err); ok {
		a.status = e.HTTPStatusCode()
	}
	return a
}

// plainCode returns one of a code's several spellings.
func plainCode(code string) string {
	code = strings.TrimPrefix(code, "AWS.SimpleQueueService.")
	return strings.Replace(strings.TrimSuffix(code, "Exception"), "KMS.", "Kms", 1)
}

func missing(err error) bool { return answerOf(err).is("QueueDoesNotExist", "NonExistentQueue") }
func denied(err error) bool  { return answerOf(err).is("AccessDenied") }

func (a answer) is(codes ...string) bool { return slices.Contains(codes, a.code) }

// fault says what an answer is about.
type fault int

const (
	ofService fault = iota // or of the login
	ofRate
	ofQueue
	ofMessage
	unlisted // the message or the queue
)

func (a answer) fault() fault {
	switch {
	case strings.Contains(a.code, "Throttl"), a.is("OverLimit"), a.status == http.StatusTooManyRequests:
		return ofRate
	case a.is("BatchRequestTooLong", "InvalidMessageContents", "InvalidParameterValue", "InvalidAttributeName", "InvalidAttributeValue", "MissingParameter"):
		return ofMessage
	case a.is("QueueDoesNotExist", "NonExistentQueue", "InvalidAddress", "AccessDenied"), strings.HasPrefix(a.code, "Kms"):
		return ofQueue
	case a.is("ExpiredToken", "IncompleteSignature", "InvalidClientTokenId", "InvalidSecurity", "InvalidSignature",
		"MissingAuthenticationToken", "NotAuthorized", "OptInRequired", "RequestExpired", "UnrecognizedClient"):
		return ofService
	case a.status == http.StatusBadRequest, a.status == http.StatusRequestEntityTooLarge:
		return unlisted
	default:
		return ofService
	}
}

// aboutContent reports whether SQS may have turned a whole request down for something in it.
func aboutContent(err error) bool {
	f := answerOf(err).fault()
	return f == ofMessage || f == unlisted
}

// requestFailure is the result for each message of a request that failed whole.
func (s *Sink) requestFailure(queue string, err error) sinks.Result {
	err = fmt.Errorf("queue %.200q: %w", queue, err)
	if errors.Is(err, errQueueName) {
		// Not Invalid, since it can be sent once the sink is given one queue.
		return refusal.OfRoute(err)
	}
	return s.failure(answerOf(err), err)
}

func (s *Sink) entryFailure(entry types.BatchResultErrorEntry) sinks.Result {
	code := aws.ToString(entry.Code)
	err := fmt.Errorf("SQS answered %s: %s", code, aws.ToString(entry.Message))
	if !entry.SenderFault {
		return sinks.Result{Outcome: sinks.PushedBack, Err: err}
	}
	return s.failure(answer{plainCode(code), http.StatusBadRequest}, err)
}

func (s *Sink) failure(a answer, err error) sinks.Result {
	switch f := a.fault(); {
	case a.is("InvalidMessageContents"):
		return sinks.Result{Outcome: sinks.Invalid, Err: err}
	case f == ofMessage:
		return sinks.Result{Outcome: sinks.Refused, Err: err}
	case f == ofRate:
		return sinks.Result{Outcome: sinks.PushedBack, Err: err}
	case f == unlisted:
		return refusal.Unlisted(err)
	case f == ofQueue && s.queue == "":
		return refusal.OfRoute(err)
	default: // the only queue's trouble is an outage too, and no message's fault
		return sinks.Result{Outcome: sinks.Unknown, Err: err}
	}
}
