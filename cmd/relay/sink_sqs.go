package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	awsconfig "github.com/aws/aws-sdk-go-v2/config"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/sqs"
)

type sqsSettings struct {
	Region    config.Text   `envconfig:"RELAY_SQS_REGION" needed:"true" expect:"a region such as eu-west-1" desc:"Where the queues are."`
	Queue     config.Text   `envconfig:"RELAY_SQS_QUEUE" expect:"a queue's name or URL" desc:"The queue for every message. Unset, each topic is the name of a queue."`
	Endpoint  config.Text   `envconfig:"RELAY_SQS_ENDPOINT" scope:"address" expect:"an https:// or http:// URL" desc:"In place of the region's own, for a VPC endpoint or an emulator."`
	KeyID     config.Secret `envconfig:"RELAY_SQS_ACCESS_KEY_ID" scope:"login" expect:"an access key id" desc:"Unset, the AWS SDK looks for credentials in its usual places, such as a role."`
	SecretKey config.Secret `envconfig:"RELAY_SQS_SECRET_ACCESS_KEY" scope:"login" expect:"a secret access key" desc:"Required with an access key id."`
}

func (s *sqsSettings) Check() error {
	_, err := s.Retrieve(context.Background())
	if s.KeyID.IsSet() != s.SecretKey.IsSet() {
		err = errors.Join(err, fmt.Errorf("%s and %s: expected both or neither", s.KeyID.Name(), s.SecretKey.Name()))
	}
	if u, parseErr := url.Parse(s.Endpoint.Value); s.Endpoint.IsSet() && (parseErr != nil || !isPlainWebURL(u)) {
		err = errors.Join(err, fmt.Errorf("%s: expected an https:// or http:// URL with no login in it", s.Endpoint.Name()))
	}
	return err
}

// Retrieve gives the keys a short life, so that rotated files are read again.
func (s *sqsSettings) Retrieve(context.Context) (aws.Credentials, error) {
	id, secret, err := credentials(&s.KeyID, &s.SecretKey)()
	return aws.Credentials{AccessKeyID: id, SecretAccessKey: secret, CanExpire: true, Expires: time.Now().Add(10 * time.Second)}, err
}

func (s *sqsSettings) open(*slog.Logger) (_ sinks.Sink, err error) {
	account := aws.Config{Region: s.Region.Value, Credentials: aws.NewCredentialsCache(s)}
	if !s.KeyID.IsSet() {
		// The SDK fetches credentials with no deadline of its own, and all requests wait for that.
		client := awsconfig.WithHTTPClient(awshttp.NewBuildableClient().WithTimeout(30 * time.Second))
		if account, err = awsconfig.LoadDefaultConfig(context.Background(), awsconfig.WithRegion(s.Region.Value), client); err != nil {
			return nil, fmt.Errorf("AWS_*: %w", err)
		}
	}
	if s.Endpoint.IsSet() {
		account.BaseEndpoint = &s.Endpoint.Value
	}
	sink, err := sqs.New(sqs.Config{AWS: account, Queue: s.Queue.Value})
	return sink, blame(config.Sources(s, "RELAY_SQS_*"), err)
}
