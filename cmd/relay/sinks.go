package main

import (
	"errors"
	"log/slog"
	"os"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/cloudevents"
	"github.com/outboxrelay/outbox-relay/sinks/stdout"
)

// sinkKinds holds the values of RELAY_SINK. A new sink needs a line here and a
// struct of its variables with an open method, as in sink_kafka.go.
var sinkKinds = []struct {
	name        string
	eventPrefix string // of its CloudEvents binding
	settings    func() sinkSettings
}{
	{"rabbitmq", cloudevents.AMQPPrefix, func() sinkSettings { return &rabbitMQSettings{} }},
	{"kafka", cloudevents.KafkaPrefix, func() sinkSettings { return &kafkaSettings{} }},
	{"stdout", cloudevents.KafkaPrefix, func() sinkSettings { return &stdoutSettings{} }},
	{"mqtt", cloudevents.MQTTPrefix, func() sinkSettings { return &mqttSettings{} }},
	{"sqs", cloudevents.KafkaPrefix, func() sinkSettings { return &sqsSettings{} }},
	{"nats", cloudevents.HTTPPrefix, func() sinkSettings { return &natsSettings{} }},
	{"servicebus", cloudevents.AMQPPrefix, func() sinkSettings { return &serviceBusSettings{} }},
	{"webhook", cloudevents.HTTPPrefix, func() sinkSettings { return &webhookSettings{} }},
}

// sinkSettings is a group of variables for config.Load.
type sinkSettings interface {
	// open builds the sink from settings that loaded well. It does not connect.
	open(log *slog.Logger) (sinks.Sink, error)
}

// openSink reads only the variables of the destination's kind of sink. For a name that is not in
// sinkKinds it returns nothing, since loading RELAY_SINK has reported that.
func (d destination) openSink(log *slog.Logger) (sinks.Sink, error) {
	for _, kind := range sinkKinds {
		if kind.name == d.Sink.Value {
			settings := kind.settings()
			if err := d.scope.Load(settings); err != nil {
				return nil, err
			}
			sink, err := settings.open(log)
			if err != nil {
				return nil, err // beside which sink may hold a nil pointer
			}
			return sink, nil
		}
	}
	return nil, nil
}

// credentials reads a login anew at each call, since its files may have been replaced.
func credentials(user, password *config.Secret) func() (string, string, error) {
	return func() (string, string, error) {
		name, nameErr := user.Read()
		secret, secretErr := password.Read()
		return name, secret, errors.Join(nameErr, secretErr)
	}
}

type stdoutSettings struct{}

func (*stdoutSettings) open(*slog.Logger) (sinks.Sink, error) { return stdout.New(os.Stdout), nil }
