package kafka

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/outboxrelay/outbox-relay/internal/kafkaauth"
)

const (
	// defaultMaxBytes is Kafka's own default for max.message.bytes.
	defaultMaxBytes = 1<<20 + 12
	// maxRequestBytes is Kafka's default for socket.request.max.bytes.
	maxRequestBytes = 100 << 20
)

// Config holds the sink's settings. Only Brokers is required.
type Config struct {
	// Brokers are the host:port addresses from which to learn the cluster.
	Brokers []string

	// Compression is none, gzip, snappy, lz4 or zstd. Empty means none, except
	// that a record which is too large otherwise goes with snappy.
	Compression string

	// MaxMessageBytes limits a record with its key, headers and framing,
	// before compression. Zero means 1,048,588, a broker's default.
	MaxMessageBytes int

	// MaxRequestBytes limits a request, which holds the batches of all
	// partitions on one broker. Zero means 100 MiB, a broker's default.
	MaxRequestBytes int

	// CreateTopics asks the broker to create missing topics.
	CreateTopics bool

	// TransactionalID makes a relay send each row exactly once, for consumers that read
	// committed records. It is a prefix, which a copy of the database must not share.
	// Such a sink works only inside a relay: its Publish fails.
	TransactionalID string

	// StateTopic keeps the record of each outbox's last transaction. Empty means
	// outbox-relay-state. The sink creates it if it is missing.
	StateTopic string

	// TLS turns encryption on. An empty ServerName takes each broker's host.
	TLS *tls.Config

	// SASLMechanism is empty, plain, scram-sha-256 or scram-sha-512, which take
	// Credentials, or oauthbearer or aws-msk-iam, which take Token.
	SASLMechanism string

	// Credentials is called for each login, so that secrets can rotate.
	Credentials func() (user, password string, err error)

	// Token gets a token, which the sink keeps for half of its life or until
	// brokers refuse it. With a zero expiry it is called for each login.
	Token func(context.Context) (token string, expires time.Time, err error)

	// SASLExtensions go with the token.
	SASLExtensions map[string]string

	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

func (c Config) compressors() (usual, lastResort kgo.Compressor, err error) {
	if c.Compression == "" {
		lastResort, err = kgo.DefaultCompressor(kgo.SnappyCompression())
		return nil, lastResort, err
	}
	codec, ok := map[string]kgo.CompressionCodec{
		"none":   kgo.NoCompression(),
		"gzip":   kgo.GzipCompression(),
		"snappy": kgo.SnappyCompression(),
		"lz4":    kgo.Lz4Compression(),
		"zstd":   kgo.ZstdCompression(),
	}[strings.ToLower(c.Compression)]
	if !ok {
		return nil, nil, fmt.Errorf("compression %q is not one of none, gzip, snappy, lz4, zstd", c.Compression)
	}
	usual, err = kgo.DefaultCompressor(codec)
	return usual, nil, err
}

func (c Config) clientOptions() ([]kgo.Opt, error) {
	if len(c.Brokers) == 0 {
		return nil, errors.New("no brokers given")
	}
	for i, address := range c.Brokers {
		// The address stays out of the error: a pasted URL may hold a password.
		if address == "" || strings.ContainsAny(address, "@/, ") {
			return nil, fmt.Errorf("broker address %d is not of the form host:port", i+1)
		}
	}
	if c.MaxMessageBytes < 0 || c.MaxRequestBytes < 0 {
		return nil, errors.New("a size limit must not be negative")
	}
	if c.StateTopic != "" {
		if err := checkTopicName(c.StateTopic); err != nil {
			return nil, fmt.Errorf("the state %w", err)
		}
	}
	opts := []kgo.Opt{
		kgo.SeedBrokers(c.Brokers...),
		kgo.ClientID("outbox-relay"),
		kgo.RequiredAcks(kgo.AllISRAcks()),
		kgo.ProduceRequestTimeout(patience),
		kgo.BrokerMaxWriteBytes(maxRequestBytes),
		kgo.RequestRetries(0),
		kgo.RequestTimeoutOverhead(30 * time.Second), // each request has a deadline of its own
		kgo.ConnIdleTimeout(3 * time.Minute),
		kgo.DisableClientMetrics(),
		// The client keeps every topic's metadata this long, in a cache with no
		// bound that the sink never reads. This is the least that it accepts.
		kgo.MetadataMinAge(10 * time.Millisecond),
	}
	login, err := kafkaauth.Login{TLS: c.TLS, Mechanism: c.SASLMechanism, Credentials: c.Credentials, Token: c.Token, Extensions: c.SASLExtensions}.Options()
	return append(opts, login...), err
}
