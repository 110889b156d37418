package sqs

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"

	"github.com/aws/aws-sdk-go-v2/aws"
	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"
	"golang.org/x/sync/errgroup"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/internal/refusal"
)

const (
	maxEntries = 10
	// maxRequests bounds one call's requests in flight.
	maxRequests = 16
)

var errUnanswered = errors.New("SQS's answer left the message out")

// flight is one message of a call.
type flight struct {
	entry  types.SendMessageBatchRequestEntry
	size   int
	result *sinks.Result
}

// Publish sends the batch in as few requests as SQS's limits allow.
func (s *Sink) Publish(ctx context.Context, batch []sinks.Message) []sinks.Result {
	ctx, cancel := s.bound(ctx)
	defer cancel()
	results := make([]sinks.Result, len(batch))
	byQueue := map[string][]flight{}
	for i := range batch {
		queue := cmp.Or(s.queue, batch[i].Topic)
		entry, size, err := entryOf(&batch[i], isFIFO(queue), s.queue != "")
		if err != nil {
			results[i] = sinks.Result{Outcome: sinks.Invalid, Err: err}
			continue
		}
		entry.Id, results[i].Err = new(strconv.Itoa(i)), errUnanswered
		byQueue[queue] = append(byQueue[queue], flight{entry, size, &results[i]})
	}

	var lookups, requests errgroup.Group
	lookups.SetLimit(maxRequests)
	requests.SetLimit(maxRequests)
	for queue, flights := range byQueue {
		lookups.Go(func() error {
			url, err := s.urlOf(ctx, queue)
			if err != nil {
				decide(flights, s.requestFailure(queue, err))
				return nil
			}
			for _, request := range pack(flights) {
				requests.Go(func() error { s.send(ctx, queue, url, request); return nil })
			}
			return nil
		})
	}
	_, _ = lookups.Wait(), requests.Wait()
	refusal.Judge(results, func(i int) string { return cmp.Or(s.queue, batch[i].Topic) })

	if slices.ContainsFunc(results, func(r sinks.Result) bool { return r.Outcome == sinks.Unknown }) {
		s.healthy.Store(false)
		s.dropConnections()
	}
	return results
}

func pack(flights []flight) (requests [][]flight) {
	for len(flights) > 0 {
		n, size := 1, flights[0].size
		for ; n < min(maxEntries, len(flights)) && size+flights[n].size <= maxBytes; n++ {
			size += flights[n].size
		}
		requests, flights = append(requests, flights[:n]), flights[n:]
	}
	return requests
}

func (s *Sink) send(ctx context.Context, queue, url string, flights []flight) {
	input := &awssqs.SendMessageBatchInput{QueueUrl: &url}
	results := map[string]*sinks.Result{}
	for _, f := range flights {
		input.Entries, results[*f.entry.Id] = append(input.Entries, f.entry), f.result
	}
	answer, err := s.client.SendMessageBatch(ctx, input)
	switch {
	case aboutContent(err) && len(flights) > 1:
		// SQS took none of them, and does not say which one is at fault.
		for alone := range slices.Chunk(flights, 1) {
			s.send(ctx, queue, url, alone)
		}
		return
	case err != nil:
		decide(flights, s.requestFailure(queue, err))
		return
	}
	for _, entry := range answer.Successful {
		if result := results[aws.ToString(entry.Id)]; result != nil {
			*result = sinks.Result{Outcome: sinks.Confirmed}
		}
	}
	for _, entry := range answer.Failed {
		if result := results[aws.ToString(entry.Id)]; result != nil {
			*result = s.entryFailure(entry)
		}
	}
}

func decide(flights []flight, result sinks.Result) {
	for _, f := range flights {
		*f.result = result
	}
}
