// Package sqstest makes queues on moto and reads them back.
package sqstest

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	awssqs "github.com/aws/aws-sdk-go-v2/service/sqs"
	"github.com/aws/aws-sdk-go-v2/service/sqs/types"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// Account is built by hand, so that the SDK looks for nothing in the
// environment, in files or at a metadata service.
func Account(endpoint string) aws.Config {
	return aws.Config{Region: "us-east-1", BaseEndpoint: &endpoint,
		Credentials: aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
			return aws.Credentials{AccessKeyID: "dummy", SecretAccessKey: "dummy"}, nil
		})}
}

// Queue is a new queue on moto, and its consumer.
type Queue struct {
	Name   string
	URL    string
	client *awssqs.Client
	Raw    []types.Message // everything that Drain has received
}

// NewQueue makes a standard queue, or a FIFO queue if suffix is ".fifo".
func NewQueue(t *testing.T, suffix string) *Queue {
	q := &Queue{Name: rand.Text() + suffix, client: awssqs.NewFromConfig(Account(testenv.SharedMoto(t).URL()))}
	attributes := map[string]string{"VisibilityTimeout": "600"}
	if suffix == ".fifo" {
		attributes["FifoQueue"] = "true"
	}
	created, err := q.client.CreateQueue(t.Context(), &awssqs.CreateQueueInput{QueueName: &q.Name, Attributes: attributes})
	require.NoError(t, err)
	q.URL = *created.QueueUrl
	return q
}

// Drain receives, decodes and deletes what the queue holds.
func (q *Queue) Drain(ctx context.Context) (messages []sinks.Message, err error) {
	for {
		got, err := q.client.ReceiveMessage(ctx, &awssqs.ReceiveMessageInput{
			QueueUrl: &q.URL, MaxNumberOfMessages: 10, MessageAttributeNames: []string{"All"},
			MessageSystemAttributeNames: []types.MessageSystemAttributeName{types.MessageSystemAttributeNameAll},
		})
		if err != nil || len(got.Messages) == 0 {
			return messages, err
		}
		done := &awssqs.DeleteMessageBatchInput{QueueUrl: &q.URL}
		for _, raw := range got.Messages {
			m, err := q.decode(raw)
			if err != nil {
				return messages, err
			}
			messages, q.Raw = append(messages, m), append(q.Raw, raw)
			done.Entries = append(done.Entries, types.DeleteMessageBatchRequestEntry{Id: raw.MessageId, ReceiptHandle: raw.ReceiptHandle})
		}
		if _, err := q.client.DeleteMessageBatch(ctx, done); err != nil {
			return messages, err
		}
	}
}

// decode does what the manual tells a consumer to do.
func (q *Queue) decode(raw types.Message) (m sinks.Message, err error) {
	headers := map[string]string{}
	for name, attribute := range raw.MessageAttributes {
		if name != "outbox-headers" {
			headers[name] = *attribute.StringValue
		} else if err := json.Unmarshal([]byte(*attribute.StringValue), &headers); err != nil {
			return m, err
		}
	}
	m = sinks.Message{Topic: q.Name, Body: []byte(*raw.Body)}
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
