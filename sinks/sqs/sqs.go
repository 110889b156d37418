// Package sqs is the sink for Amazon SQS, with standard and FIFO queues.
package sqs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"

	"github.com/outboxrelay/outbox-relay/sinks"
)

const (
	// callTimeout bounds a call whose context does not.
	callTimeout = time.Hour
	// probeQueue need not exist: "not found" also shows that the login works.
	probeQueue = "outbox-relay-probe"
)

var (
	errClosed    = errors.New("the SQS sink is closed")
	errQueueName = errors.New("an SQS queue's name has up to 80 letters, digits, - and _, and may end in .fifo")
	queueName    = regexp.MustCompile(`^([\w-]{1,80}|[\w-]{1,75}\.fifo)$`)
	queueURL     = regexp.MustCompile(`^https?://[^@\s/]+/[^@\s?#]*[^@\s?#/]$`)
)

// Config holds the sink's settings.
type Config struct {
	// AWS gives the region, the credentials and any other endpoint.
	AWS aws.Config

	// Queue, a name or a URL, takes every message. Without it, each message's
	// topic is the name of its queue.
	Queue string
}

// Sink publishes to SQS.
type Sink struct {
	client    *awssqs.Client
	transport *http.Transport // nil if the caller brought an HTTP client
	queue     string

	urls    sync.Map // of the queues that were found, by name
	healthy atomic.Bool

	life context.Context // ends with Close, and takes every request with it
	end  context.CancelFunc
}

var _ sinks.Inspector = (*Sink)(nil)

// New checks the settings. It does not connect.
func New(cfg Config) (*Sink, error) {
	if cfg.AWS.Region == "" || cfg.AWS.Credentials == nil {
		return nil, errors.New("SQS needs a region and credentials")
	}
	if cfg.Queue != "" && !queueName.MatchString(cfg.Queue) && !queueURL.MatchString(cfg.Queue) {
		return nil, fmt.Errorf("the queue is neither a URL nor a name: %w", errQueueName)
	}
	s := &Sink{queue: cfg.Queue}
	s.life, s.end = context.WithCancel(context.Background())
	s.client = awssqs.NewFromConfig(cfg.AWS, func(o *awssqs.Options) {
		// The relay retries. The SDK would repeat at-most-once messages too.
		o.Retryer, o.RetryMaxAttempts = aws.NopRetryer{}, 0
		o.APIOptions = append(o.APIOptions, hideSecrets)
		// The SDK's own client has no way to close its connections.
		if own, ok := o.HTTPClient.(*awshttp.BuildableClient); ok {
			s.transport = own.GetTransport()
			s.transport.MaxIdleConnsPerHost, s.transport.MaxConnsPerHost = 4*maxRequests, 8*maxRequests
			o.HTTPClient = &http.Client{
				Transport:     s.transport,
				CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
			}
		}
	})
	return s, nil
}

// Ready asks SQS only at the start and after a failure, since requests cost money.
func (s *Sink) Ready(ctx context.Context) error {
	if s.life.Err() != nil {
		return errClosed
	}
	if s.healthy.Load() {
		return nil
	}
	ctx, cancel := s.bound(ctx)
	defer cancel()
	// A policy may well deny this request and allow sending.
	if err := s.probe(ctx); err != nil && !denied(err) {
		return fmt.Errorf("reach SQS: %w", err)
	}
	s.healthy.Store(true)
	return nil
}

func (s *Sink) probe(ctx context.Context) (err error) {
	if queueURL.MatchString(s.queue) {
		_, err = s.client.GetQueueAttributes(ctx, &awssqs.GetQueueAttributesInput{QueueUrl: &s.queue})
		return err
	}
	_, err = s.client.GetQueueUrl(ctx, &awssqs.GetQueueUrlInput{QueueName: new(cmp.Or(s.queue, probeQueue))})
	if s.queue == "" && missing(err) {
		return nil
	}
	return err
}

// Close ends the requests in flight.
func (s *Sink) Close() error {
	s.end()
	s.dropConnections()
	return nil
}

func (s *Sink) dropConnections() {
	if s.transport != nil {
		s.transport.CloseIdleConnections()
	}
}

// bound returns a context that also ends with Close.
func (s *Sink) bound(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	stop := context.AfterFunc(s.life, cancel)
	if s.life.Err() != nil {
		cancel()
	}
	return ctx, func() { stop(); cancel() }
}

// urlOf takes the sink's queue or a topic.
func (s *Sink) urlOf(ctx context.Context, queue string) (string, error) {
	if queue == s.queue && queueURL.MatchString(queue) {
		return queue, nil
	}
	if !queueName.MatchString(queue) {
		return "", errQueueName
	}
	if url, ok := s.urls.Load(queue); ok {
		return url.(string), nil
	}
	found, err := s.client.GetQueueUrl(ctx, &awssqs.GetQueueUrlInput{QueueName: &queue})
	if err != nil {
		return "", err
	}
	url := aws.ToString(found.QueueUrl)
	s.urls.Store(queue, url)
	return url, nil
}

func isFIFO(queue string) bool { return strings.HasSuffix(queue, ".fifo") }
