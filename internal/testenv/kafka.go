package testenv

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// lifecycle is what the real broker and its stand-in both offer; see server.
type lifecycle interface {
	Addr() string
	Dir() string
	Log() string
	Start(context.Context) error
	Kill() error
	Stop() error
	Freeze() error
	Thaw() error
	Close()
}

// Kafka is an Apache Kafka node that creates no topic by itself.
type Kafka struct {
	lifecycle
	classPath string
}

var sharedKafka = shared(StartKafka)

// SharedKafka returns the test binary's own broker. A test that stops or kills
// a broker starts another with StartKafka.
func SharedKafka(t testing.TB) *Kafka {
	t.Helper()
	return sharedKafka(t)
}

// StartKafka starts a new broker. Each property has the form name=value. The
// values of listeners, advertised.listeners and listener.security.protocol.map
// are added to the broker's own; any other replaces the default.
//
// Where Apache Kafka cannot be installed, kfake stands in, except in CI.
func StartKafka(ctx context.Context, properties ...string) (*Kafka, error) {
	if err := Install(ctx, "kafka"); errors.Is(err, ErrStandIn) {
		return startStandIn(ctx, err, properties)
	} else if err != nil {
		return nil, err
	}
	controllerPort, err := FreePort()
	if err != nil {
		return nil, err
	}
	return startKafkaNode(ctx, controllerPort, properties)
}

func startKafkaNode(ctx context.Context, controllerPort int, properties []string) (*Kafka, error) {
	jars, err := kafkaJars()
	if err != nil {
		return nil, err
	}
	s := &server{}
	k := &Kafka{lifecycle: s, classPath: filepath.Join(jars, "*")}
	if err := s.launch(ctx, "kafka", func(ctx context.Context) error { return k.prepare(ctx, s, controllerPort, properties) }); err != nil {
		return nil, err
	}
	return k, nil
}

func (k *Kafka) prepare(ctx context.Context, s *server, controllerPort int, properties []string) error {
	const file = "server.properties"
	if err := s.workspace.writeLines(file, kafkaProperties(s.Addr(), loopback(controllerPort), properties)...); err != nil {
		return err
	}
	args := []string{"kafka.Kafka", file}
	for _, property := range properties {
		// The broker reads an issuer's keys only from where the JVM allows it to.
		if keys, ok := strings.CutPrefix(property, "sasl.oauthbearer.jwks.endpoint.url="); ok {
			args = append([]string{"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls=" + keys}, args...)
		}
	}
	s.command = func() *exec.Cmd { return k.java(args...) }
	s.probe = func(ctx context.Context) error { return k.admin(ctx, brokerReady) }
	return s.workspace.run(ctx, "format", k.java("kafka.tools.StorageTool", "format", "--config", file, "--cluster-id", "b3V0Ym94LXJlbGF5LWRldg"))
}

func kafkaProperties(broker, controller string, extra []string) []string {
	lines := []string{
		"process.roles=broker,controller",
		"node.id=1",
		"log.dirs=data",
		"controller.quorum.voters=1@" + controller,
		"controller.listener.names=CONTROLLER",
		"auto.create.topics.enable=false",
		"group.initial.rebalance.delay.ms=0",
		"offsets.topic.num.partitions=1",
		"offsets.topic.replication.factor=1",
		"transaction.state.log.num.partitions=1",
		"transaction.state.log.replication.factor=1",
		"transaction.state.log.min.isr=1",
		"log.cleaner.dedupe.buffer.size=4194304",
		// A killed broker can rejoin only when its old lease has run out.
		"broker.heartbeat.interval.ms=250",
		"broker.session.timeout.ms=5000",
	}
	lists := map[string]string{
		"listeners":                      "PLAINTEXT://" + broker + ",CONTROLLER://" + controller,
		"advertised.listeners":           "PLAINTEXT://" + broker,
		"listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
	}
	for _, property := range extra {
		if name, value, _ := strings.Cut(property, "="); lists[name] != "" {
			lists[name] += "," + value
		} else {
			lines = append(lines, property)
		}
	}
	for name, value := range lists {
		lines = append(lines, name+"="+value)
	}
	return lines
}

func (k *Kafka) java(args ...string) *exec.Cmd {
	return exec.Command(javaProgram.find(), append([]string{
		"-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1",
		"-XX:-UsePerfData", "-Djava.io.tmpdir=" + k.Dir(), // no files outside the folder
		"-Djava.net.preferIPv4Stack=true", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
		"-cp", k.classPath,
	}, args...)...)
}

// Brokers returns the addresses to give a client.
func (k *Kafka) Brokers() []string { return []string{k.Addr()} }

// ClassPath returns the Java class path of the broker and its clients. It is empty for the stand-in.
func (k *Kafka) ClassPath() string { return k.classPath }

// StandIn reports whether this is kfake instead of Apache Kafka.
func (k *Kafka) StandIn() bool { return k.classPath == "" }

// CreateTopic creates a topic with a new name, and returns the name.
func (k *Kafka) CreateTopic(t testing.TB, partitions int32, configs map[string]string) string {
	t.Helper()
	name := uniqueName("test")
	require.NoError(t, k.AddTopic(context.Background(), name, partitions, configs))
	return name
}

// AddTopic creates the named topic, and returns when all its partitions take records.
func (k *Kafka) AddTopic(ctx context.Context, name string, partitions int32, configs map[string]string) error {
	values := map[string]*string{}
	for key, value := range configs {
		values[key] = &value
	}
	const defaultReplicas = -1
	return k.admin(ctx, func(ctx context.Context, admin *kadm.Client) error {
		if _, err := admin.CreateTopic(ctx, partitions, defaultReplicas, values, name); err != nil {
			return fmt.Errorf("create topic %s: %w", name, err)
		}
		for {
			offsets, err := admin.ListEndOffsets(ctx, name)
			if err = errors.Join(err, offsets.Error()); err == nil && len(offsets[name]) == int(partitions) {
				return nil
			}
			if wait.For(ctx, 20*time.Millisecond) != nil {
				return fmt.Errorf("wait for topic %s: %w", name, errors.Join(ctx.Err(), err))
			}
		}
	})
}

func (k *Kafka) admin(ctx context.Context, use func(context.Context, *kadm.Client) error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	client, err := kgo.NewClient(kgo.SeedBrokers(k.Addr()), kgo.MetadataMinAge(10*time.Millisecond),
		kgo.RetryBackoffFn(func(int) time.Duration { return 50 * time.Millisecond }))
	if err != nil {
		return err
	}
	defer client.Close()
	admin := kadm.NewClient(client)
	admin.SetTimeoutMillis(int32(patience.Milliseconds()))
	return use(ctx, admin)
}

// brokerReady wants the broker in the cluster and leading all its partitions.
func brokerReady(ctx context.Context, admin *kadm.Client) error {
	metadata, err := admin.Metadata(ctx)
	if err != nil {
		return err
	}
	if len(metadata.Brokers) == 0 {
		return errors.New("the broker has not joined the cluster")
	}
	metadata.Topics.EachPartition(func(partition kadm.PartitionDetail) {
		if partition.Leader < 0 {
			err = fmt.Errorf("topic %s has a partition with no leader", partition.Topic)
		}
	})
	return err
}
