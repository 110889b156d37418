package main

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

const (
	awsKeyID, awsSecret = "dummy", "dummy-secret"
	// Every process that may look for AWS credentials gets this, so that it asks no other machine.
	noMetadata = "AWS_EC2_METADATA_DISABLED=true"
)

func awsKeys(secret string, more ...string) []string {
	return append([]string{noMetadata, "AWS_ACCESS_KEY_ID=" + awsKeyID, "AWS_SECRET_ACCESS_KEY=" + secret, "AWS_SESSION_TOKEN=dummy/session+"}, more...)
}

// signedFor checks a presigned URL by the rules of Signature Version 4, with none of the SDK's code.
func signedFor(signed *url.URL, host, region, service string) bool {
	query := signed.Query()
	signature, stamp := query.Get("X-Amz-Signature"), query.Get("X-Amz-Date")
	query.Del("X-Amz-Signature")
	query.Del("User-Agent")
	at, err := time.Parse("20060102T150405Z", stamp)
	if err != nil || time.Since(at).Abs() > 15*time.Minute || signed.Host != host {
		return false
	}
	digest := func(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }
	scope := stamp[:8] + "/" + region + "/" + service + "/aws4_request"
	request := "GET\n/\n" + strings.ReplaceAll(query.Encode(), "+", "%20") + "\nhost:" + host + "\n\nhost\n" + digest("")
	key := []byte("AWS4" + awsSecret)
	for _, text := range append(strings.Split(scope, "/"), "AWS4-HMAC-SHA256\n"+stamp+"\n"+scope+"\n"+digest(request)) {
		mac := hmac.New(sha256.New, key)
		mac.Write([]byte(text))
		key = mac.Sum(nil)
	}
	return query.Get("X-Amz-Credential") == awsKeyID+"/"+scope && hex.EncodeToString(key) == signature
}

func serverTLS(t *testing.T) (config *tls.Config, caFile string) {
	certs, err := testenv.NewCerts(t.TempDir())
	require.NoError(t, err)
	return &tls.Config{Certificates: certs.ServerTLS().Certificates}, certs.CAFile
}

// rds stands in for an instance with IAM authentication, in front of a real Postgres.
type rds struct {
	host, port, region string
	postgres           string
	tls                *tls.Config
	logins             output // a line for each: the verdict, the token's time and the application's name
}

func startRDS(t *testing.T, postgres *testenv.Postgres, region string) *rds {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	r := &rds{host: "db.abc." + region + ".rds.amazonaws.com", region: region, postgres: postgres.Addr()}
	_, r.port, _ = net.SplitHostPort(listener.Addr().String())
	r.tls, _ = serverTLS(t)
	var sessions sync.WaitGroup
	t.Cleanup(func() { _ = listener.Close(); sessions.Wait() })
	sessions.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			sessions.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(t.Context(), func() { _ = conn.Close() })()
				r.serve(conn)
			})
		}
	})
	return r
}

// address has a hostaddr, so that the name is never looked up.
func (r *rds) address(database string) string {
	return fmt.Sprintf("postgres://postgres@%s:%s/%s?hostaddr=127.0.0.1&sslmode=require", r.host, r.port, database)
}

func (r *rds) serve(conn net.Conn) {
	if first, _ := pgproto3.NewBackend(conn, conn).ReceiveStartupMessage(); first == nil {
		return
	} else if _, asksForTLS := first.(*pgproto3.SSLRequest); !asksForTLS {
		return
	}
	_, _ = conn.Write([]byte("S"))
	conn = tls.Server(conn, r.tls)
	client := pgproto3.NewBackend(conn, conn)
	first, _ := client.ReceiveStartupMessage()
	startup, ok := first.(*pgproto3.StartupMessage)
	if !ok || !r.admits(client, startup.Parameters) {
		return
	}
	server, err := net.Dial("tcp", r.postgres)
	if err != nil {
		return
	}
	greeting, _ := startup.Encode(nil)
	_, _ = server.Write(greeting)
	go func() { _, _ = io.Copy(server, conn); _ = server.Close() }()
	_, _ = io.Copy(conn, server)
}

func (r *rds) admits(client *pgproto3.Backend, startup map[string]string) bool {
	client.Send(&pgproto3.AuthenticationCleartextPassword{})
	_ = client.Flush()
	answer, _ := client.Receive()
	password, ok := answer.(*pgproto3.PasswordMessage)
	if !ok {
		return false
	}
	token, err := url.Parse("https://" + password.Password)
	if err != nil || !signedFor(token, r.host+":"+r.port, r.region, "rds-db") ||
		token.Query().Get("Action") != "connect" || token.Query().Get("DBUser") != startup["user"] {
		fmt.Fprintln(&r.logins, "refused", startup["application_name"])
		client.Send(&pgproto3.ErrorResponse{Severity: "FATAL", Code: "28000", Message: "PAM authentication failed"})
		_ = client.Flush()
		return false
	}
	fmt.Fprintln(&r.logins, "admitted", token.Query().Get("X-Amz-Date"), startup["application_name"])
	return true
}

// startMSK stands in for a cluster in eu-west-1 with IAM authentication and the topic "t".
// Its sessions last two seconds. The output has the time of each token that it admits.
func startMSK(t *testing.T) (env []string, logins *output) {
	config, caFile := serverTLS(t)
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, "t"), kfake.TLS(config))
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	logins = &output{}
	cluster.ControlKey(int16(kmsg.SASLHandshake), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		response := request.ResponseKind().(*kmsg.SASLHandshakeResponse)
		if request.(*kmsg.SASLHandshakeRequest).Mechanism != "OAUTHBEARER" {
			response.ErrorCode = kerr.UnsupportedSaslMechanism.Code
		}
		return response, nil, true
	})
	cluster.ControlKey(int16(kmsg.SASLAuthenticate), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		response := request.ResponseKind().(*kmsg.SASLAuthenticateResponse)
		_, encoded, _ := strings.Cut(strings.TrimRight(string(request.(*kmsg.SASLAuthenticateRequest).SASLAuthBytes), "\x01"), "auth=Bearer ")
		text, _ := base64.RawURLEncoding.DecodeString(encoded)
		token, err := url.Parse(string(text))
		if err != nil || !signedFor(token, "kafka.eu-west-1.amazonaws.com", "eu-west-1", "kafka-cluster") || token.Query().Get("Action") != "kafka-cluster:Connect" {
			response.ErrorCode, response.ErrorMessage = kerr.SaslAuthenticationFailed.Code, new("Access denied")
			return response, nil, true
		}
		fmt.Fprintln(logins, "admitted", token.Query().Get("X-Amz-Date"))
		response.SessionLifetimeMillis = 2000
		return response, nil, true
	})
	return []string{"RELAY_KAFKA_BROKERS=" + cluster.ListenAddrs()[0], "RELAY_KAFKA_TLS_CA_FILE=" + caFile, "RELAY_KAFKA_SASL_MECHANISM=AWS_MSK_IAM"}, logins
}
