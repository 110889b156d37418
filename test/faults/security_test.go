//go:build faults

package faults

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/broker"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

const password = "correct-horse-battery"

func newCerts(t *testing.T) *testenv.Certs {
	t.Helper()
	certs, err := testenv.NewCerts(t.TempDir())
	require.NoError(t, err)
	return certs
}

func freeAddr(t *testing.T) string {
	t.Helper()
	port, err := testenv.FreePort()
	require.NoError(t, err)
	return fmt.Sprint("127.0.0.1:", port)
}

func contents(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

// rotating is a file of which a reader never sees half.
type rotating string

func newRotating(t *testing.T, text string) rotating {
	file := rotating(filepath.Join(t.TempDir(), "secret"))
	file.set(t, text)
	return file
}

func (f rotating) set(t *testing.T, text string) {
	require.NoError(t, errors.Join(os.WriteFile(string(f)+".new", []byte(text), 0o600), os.Rename(string(f)+".new", string(f))))
}

// tlsFiles trusts one authority, and presents the client certificate of another, if any.
func tlsFiles(prefix string, trusted, client *testenv.Certs) []string {
	settings := []string{prefix + "CA_FILE=" + trusted.CAFile}
	if client != nil {
		settings = append(settings, prefix+"CERT_FILE="+client.ClientCertFile, prefix+"KEY_FILE="+client.ClientKeyFile)
	}
	return settings
}

// login is one way to connect. Without a refusal it must work at once. With
// one it must send nothing, and then work after mend, if there is one.
type login struct {
	settings []string
	refusal  string // a pattern for /readyz
	mend     func(*testing.T)
}

// tlsLogins are the cases for a listener that demands a client certificate.
func tlsLogins(t *testing.T, prefix string, certs *testenv.Certs, address string) map[string]login {
	strangers := newCerts(t)
	cert, key := newRotating(t, contents(t, strangers.ClientCertFile)), newRotating(t, contents(t, strangers.ClientKeyFile))
	// Under TLS 1.3 a client learns of a refused certificate late, often only as a closed connection.
	const hungUp = "broker: .*connect"
	return map[string]login{
		"client certificate":    {settings: with(tlsFiles(prefix, certs, certs), address)},
		"untrusted server":      {settings: with(tlsFiles(prefix, strangers, certs), address), refusal: "unknown authority"},
		"no client certificate": {settings: with(tlsFiles(prefix, certs, nil), address), refusal: hungUp},
		"wrong client certificate, then rotated": {
			settings: with(tlsFiles(prefix, certs, nil), address, prefix+"CERT_FILE="+string(cert), prefix+"KEY_FILE="+string(key)),
			refusal:  hungUp,
			mend: func(t *testing.T) {
				cert.set(t, contents(t, certs.ClientCertFile))
				key.set(t, contents(t, certs.ClientKeyFile))
			},
		},
	}
}

// tryLogins gives each to a relay and to a receiver. On RabbitMQ that reads the queue "received".
func tryLogins(t *testing.T, source string, newBroker func() broker.Broker, logins map[string]login) {
	for name, l := range logins {
		t.Run(name, func(t *testing.T) {
			r := on(t, newBroker())
			r.Commit(rig.Spread(20, "k", 10)...)
			relay := r.Start(slices.Concat(fewAttempts, l.settings, []string{"RELAY_LOG_LEVEL=debug"})...)
			receiver := r.StartReceiver(with(l.settings,
				"RELAY_SOURCE="+source, "RELAY_RABBITMQ_QUEUE=received", "RELAY_KAFKA_TOPICS="+r.Topic, "RELAY_LOG_LEVEL=debug")...)
			if l.refusal != "" {
				receiver.AwaitUnready("broker: .*(certificate|password|SASL|tls|TLS|EOF|closed|not open|reset|broken pipe)")
				relay.AwaitUnready(l.refusal)
				_, reason := relay.Get("/readyz")
				t.Log(reason)
				assert.NotContains(t, reason, password)
				assert.Empty(t, r.Messages())
				assert.Equal(t, 20, r.Count(`status = 'pending' AND attempts = 0`))
			}
			if l.mend != nil {
				l.mend(t)
			}
			if l.refusal == "" || l.mend != nil {
				r.Audit(0)
				receiver.AwaitReady()
			}
			assert.NotContains(t, relay.Log()+receiver.Log(), password)
		})
	}
}

func TestRabbitMQLoginsOverTLS(t *testing.T) {
	t.Parallel()
	const prefix = "RELAY_RABBITMQ_TLS_"
	certs, addr := newCerts(t), freeAddr(t)
	node := own(t, testenv.StartRabbitMQ,
		"listeners.ssl.default = "+addr,
		"ssl_options.cacertfile = "+certs.CAFile, "ssl_options.certfile = "+certs.ServerCertFile, "ssl_options.keyfile = "+certs.ServerKeyFile,
		"ssl_options.verify = verify_peer", "ssl_options.fail_if_no_peer_cert = true",
		"ssl_cert_login_from = common_name", "auth_mechanisms.1 = PLAIN", "auth_mechanisms.2 = EXTERNAL")
	require.NoError(t, node.EnablePlugin(t.Context(), "rabbitmq_auth_mechanism_ssl"))
	for path, body := range map[string]string{"relay": `{"password":"` + password + `","tags":""}`, testenv.ClientName: `{"password_hash":"","tags":""}`} {
		_, userErr := node.API(t.Context(), http.MethodPut, "users/"+path, body)
		_, grantErr := node.API(t.Context(), http.MethodPut, "permissions/%2F/"+path, `{"configure":"^$","write":"^outbox$","read":"^received$"}`)
		require.NoError(t, errors.Join(userErr, grantErr))
	}
	_, err := node.API(t.Context(), http.MethodPut, "queues/%2F/received", `{"durable":true}`)
	require.NoError(t, err)
	withPassword := func(secret string) string { return "amqps://relay:" + secret + "@" + addr + "/" }
	file := newRotating(t, withPassword(password+"-old"))

	logins := tlsLogins(t, prefix, certs, "RELAY_RABBITMQ_URL="+withPassword(password))
	logins["login by certificate"] = login{settings: with(tlsFiles(prefix, certs, certs), "RELAY_RABBITMQ_URL=amqps://"+addr)}
	logins["the system's authorities"] = login{settings: []string{"RELAY_RABBITMQ_URL=" + withPassword(password)}, refusal: "certificate"}
	logins["wrong password, then rotated"] = login{
		settings: with(tlsFiles(prefix, certs, certs), "RELAY_RABBITMQ_URL=", "RELAY_RABBITMQ_URL_FILE="+string(file)),
		refusal:  "username or password",
		mend:     func(t *testing.T) { file.set(t, withPassword(password)+"\n") },
	}
	tryLogins(t, "rabbitmq", func() broker.Broker { return broker.NewRabbitMQ(node.URL()) }, logins)
}

func TestKafkaLoginsOverTLS(t *testing.T) {
	t.Parallel()
	const prefix, modules = "RELAY_KAFKA_TLS_", ".sasl.jaas.config=org.apache.kafka.common.security."
	certs, mutual, sasl, misnamed := newCerts(t), freeAddr(t), freeAddr(t), freeAddr(t)
	keystore := func(key, cert string) string { return string(newRotating(t, contents(t, key)+contents(t, cert))) }
	listeners := "MUTUAL://" + mutual + ",LOGIN://" + sasl + ",MISNAMED://" + misnamed
	node := own(t, testenv.StartKafka,
		"listeners="+listeners, "advertised.listeners="+listeners, "listener.security.protocol.map=MUTUAL:SSL,LOGIN:SASL_SSL,MISNAMED:SSL",
		"ssl.keystore.type=PEM", "ssl.keystore.location="+keystore(certs.ServerKeyFile, certs.ServerCertFile),
		"ssl.truststore.type=PEM", "ssl.truststore.location="+certs.CAFile,
		"listener.name.mutual.ssl.client.auth=required",
		// The right authority signed this one, but not for this host.
		"listener.name.misnamed.ssl.keystore.location="+keystore(certs.ClientKeyFile, certs.ClientCertFile),
		"sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
		"listener.name.login.plain"+modules+`plain.PlainLoginModule required user_relay="`+password+`";`,
		"listener.name.login.scram-sha-256"+modules+"scram.ScramLoginModule required;",
		"listener.name.login.scram-sha-512"+modules+"scram.ScramLoginModule required;")
	admin := kadm.NewClient(kafkaClient(t, node.Brokers()))
	for _, mechanism := range []kadm.ScramMechanism{kadm.ScramSha256, kadm.ScramSha512} {
		altered, err := admin.AlterUserSCRAMs(t.Context(), nil, []kadm.UpsertSCRAM{{User: "relay", Mechanism: mechanism, Iterations: 4096, Password: password}})
		require.NoError(t, errors.Join(err, altered.Error()))
	}

	const brokers = "RELAY_KAFKA_BROKERS="
	logins := tlsLogins(t, prefix, certs, brokers+mutual)
	logins["the system's authorities"] = login{settings: []string{brokers + mutual, "RELAY_KAFKA_TLS=true"}, refusal: "certificate"}
	logins["another host's certificate"] = login{settings: with(tlsFiles(prefix, certs, nil), brokers+misnamed), refusal: "certificate for 127.0.0.1"}
	logins["no fallback to plain text"] = login{settings: tlsFiles(prefix, certs, certs), refusal: "broker: .*Kafka"}
	for _, mechanism := range []string{"plain", "scram-sha-256", "scram-sha-512"} {
		file := newRotating(t, password+"-old")
		logins[mechanism+" with a wrong password, then rotated"] = login{
			settings: with(tlsFiles(prefix, certs, nil), brokers+sasl, "RELAY_KAFKA_SASL_MECHANISM="+mechanism,
				"RELAY_KAFKA_SASL_USERNAME=relay", "RELAY_KAFKA_SASL_PASSWORD_FILE="+string(file)),
			refusal: "SASL_AUTHENTICATION_FAILED",
			mend:    func(t *testing.T) { file.set(t, password+"\r\n") },
		}
	}
	tryLogins(t, "kafka", func() broker.Broker { return broker.NewKafka(node, nil) }, logins)
}
