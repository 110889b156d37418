package sqs

import (
	"context"
	"errors"
	"fmt"
	"slices"

	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// Inspect checks the credentials and looks for the routes' queues. Only
// sending shows the permission to send.
func (s *Sink) Inspect(ctx context.Context, routes []sinks.Route) []sinks.Finding {
	ctx, cancel := s.bound(ctx)
	defer cancel()
	if err := s.probe(ctx); err != nil && !denied(err) && !missing(err) {
		return []sinks.Finding{{Severity: sinks.Failure, Check: "login", Detail: err.Error(),
			Fix: "Correct the AWS credentials, RELAY_SQS_REGION or RELAY_SQS_ENDPOINT."}}
	}
	findings := []sinks.Finding{{Severity: sinks.Fine, Check: "login", Detail: "SQS in " + s.client.Options().Region}}
	if s.queue != "" {
		return append(findings, s.inspectQueue(ctx, s.queue))
	}
	var queues []string
	for _, r := range routes {
		queues = append(queues, r.Topic)
	}
	slices.Sort(queues)
	for _, queue := range slices.Compact(queues) {
		findings = append(findings, s.inspectQueue(ctx, queue))
	}
	return findings
}

func (s *Sink) inspectQueue(ctx context.Context, queue string) sinks.Finding {
	finding := func(severity sinks.Severity, detail any, fix string) sinks.Finding {
		return sinks.Finding{Severity: severity, Check: "queue", Detail: fmt.Sprintf("%.200q: %v", queue, detail), Fix: fix}
	}
	url, err := s.urlOf(ctx, queue)
	if errors.Is(err, errQueueName) {
		return finding(sinks.Failure, err, "Set RELAY_SQS_QUEUE to send every topic to one queue, or name topics after queues.")
	}
	var answer *awssqs.GetQueueAttributesOutput
	if err == nil {
		answer, err = s.client.GetQueueAttributes(ctx, &awssqs.GetQueueAttributesInput{
			QueueUrl: &url, AttributeNames: []types.QueueAttributeName{types.QueueAttributeNameMaximumMessageSize},
		})
	}
	switch {
	case url != "" && denied(err):
		return finding(sinks.Warning, err, "Allow sqs:GetQueueAttributes for this check. Sending does not need it.")
	case err != nil:
		return finding(sinks.Failure, err, "Create the queue in this region, and allow sqs:GetQueueUrl and sqs:SendMessage on it.")
	case !isFIFO(queue):
		return finding(sinks.Warning, "a standard queue keeps no order", "Use a FIFO queue if consumers rely on each key's order.")
	default:
		return finding(sinks.Fine, "FIFO, messages of up to "+answer.Attributes["MaximumMessageSize"]+" bytes", "")
	}
}
