package sqs

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"
	"github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// account is built by hand, so that the SDK looks for nothing in the
// environment, in files or at a metadata service.
func account(endpoint string) aws.Config {
	return aws.Config{Region: "us-east-1", BaseEndpoint: &endpoint,
		Credentials: aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
			return aws.Credentials{AccessKeyID: "dummy", SecretAccessKey: "dummy"}, nil
		})}
}

func open(t *testing.T, endpoint, queue string) *Sink {
	s, err := New(Config{AWS: account(endpoint), Queue: queue})
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func message(topic string) sinks.Message {
	return sinks.Message{ID: uuid.NewString(), Topic: topic, Body: []byte("body")}
}

func publish(t *testing.T, s *Sink, batch ...sinks.Message) (outcomes []string) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	for _, r := range s.Publish(ctx, batch) {
		require.Equal(t, r.Outcome == sinks.Confirmed, r.Err == nil)
		if r.Err != nil {
			t.Log(r.Err)
		}
		outcomes = append(outcomes, r.Outcome.String())
	}
	return outcomes
}

// queue is a new queue on moto, and its consumer.
type queue struct {
	name, url string
	client    *awssqs.Client
	raw       []types.Message
}

func newQueue(t *testing.T, suffix string) *queue {
	q := &queue{name: rand.Text() + suffix, client: awssqs.NewFromConfig(account(testenv.SharedMoto(t).URL()))}
	attributes := map[string]string{"VisibilityTimeout": "600"}
	if suffix == ".fifo" {
		attributes["FifoQueue"] = "true"
	}
	created, err := q.client.CreateQueue(t.Context(), &awssqs.CreateQueueInput{QueueName: &q.name, Attributes: attributes})
	require.NoError(t, err)
	q.url = *created.QueueUrl
	return q
}

func (q *queue) drain(ctx context.Context) (messages []sinks.Message, err error) {
	for {
		got, err := q.client.ReceiveMessage(ctx, &awssqs.ReceiveMessageInput{
			QueueUrl: &q.url, MaxNumberOfMessages: 10, MessageAttributeNames: []string{"All"},
			MessageSystemAttributeNames: []types.MessageSystemAttributeName{types.MessageSystemAttributeNameAll},
		})
		if err != nil || len(got.Messages) == 0 {
			return messages, err
		}
		done := &awssqs.DeleteMessageBatchInput{QueueUrl: &q.url}
		for _, raw := range got.Messages {
			m, err := q.decode(raw)
			if err != nil {
				return messages, err
			}
			messages, q.raw = append(messages, m), append(q.raw, raw)
			done.Entries = append(done.Entries, types.DeleteMessageBatchRequestEntry{Id: raw.MessageId, ReceiptHandle: raw.ReceiptHandle})
		}
		if _, err := q.client.DeleteMessageBatch(ctx, done); err != nil {
			return messages, err
		}
	}
}

// decode does what docs/sqs.md tells a consumer to do.
func (q *queue) decode(raw types.Message) (m sinks.Message, err error) {
	headers := map[string]string{}
	for name, attribute := range raw.MessageAttributes {
		if name != "outbox-headers" {
			headers[name] = *attribute.StringValue
		} else if err := json.Unmarshal([]byte(*attribute.StringValue), &headers); err != nil {
			return m, err
		}
	}
	m = sinks.Message{Topic: q.name, Body: []byte(*raw.Body)}
	fields := map[string]*string{"id": &m.ID, "outbox-key": &m.Key, "outbox-topic": &m.Topic, "type": &m.Type, "content-type": &m.ContentType}
	_, m.HasKey = headers["outbox-key"]
	for name, value := range headers {
		if field := fields[name]; field != nil {
			*field = value
		} else if name != "outbox-encoding" {
			m.Headers = append(m.Headers, sinks.Header{Name: name, Value: value})
		}
	}
	switch headers["outbox-encoding"] {
	case "base64":
		m.Body, err = base64.StdEncoding.DecodeString(*raw.Body)
	case "empty":
		m.Body = []byte{}
	case "tombstone":
		m.Body = nil
	}
	return m, err
}
