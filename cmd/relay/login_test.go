package main

import (
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func fileWith(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func databaseIn(t *testing.T, address string) string {
	parsed, err := url.Parse(address)
	require.NoError(t, err)
	return parsed.Path[1:]
}

// awaitNewToken waits for a login with a token that is signed after now. Provoke may bring one about.
func awaitNewToken(t *testing.T, logins *output, provoke func()) {
	t.Helper()
	now := time.Now().UTC().Format("admitted 20060102T150405Z~")
	require.Eventually(t, func() bool {
		provoke()
		return slices.ContainsFunc(strings.Split(logins.String(), "\n"), func(line string) bool { return strings.HasPrefix(line, "admitted") && line > now })
	}, time.Minute, 200*time.Millisecond)
}

const iam = "RELAY_DATABASE_AUTH=aws-iam"

func TestEveryConnectionLogsInToRDSWithANewToken(t *testing.T) {
	t.Parallel()
	postgres := testenv.SharedPostgres(t)
	direct, first, listening := postgres.NewDatabase(t), startRDS(t, postgres, "eu-west-1"), startRDS(t, postgres, "us-east-2")
	name := databaseIn(t, direct)
	_, deadPort, _ := strings.Cut(closedAddress(t), ":")
	env := awsKeys(awsSecret, iam, "RELAY_SINK=stdout", "PGPASSWORD=stray", "AWS_REGION=ap-south-1",
		fmt.Sprintf("RELAY_DATABASE_URL=host=down.abc.us-west-1.rds.amazonaws.com,%s port=%s,%s hostaddr=127.0.0.1,127.0.0.1 user=postgres dbname=%s", first.host, deadPort, first.port, name),
		"RELAY_LISTEN_DATABASE_URL="+listening.address(name), "RELAY_CONSUMER_DATABASE_URL="+listening.address(name))
	start(t, "migrate", env...).exits(0)
	start(t, "migrate --inbox", env...).exits(0)
	assert.Contains(t, start(t, "doctor", env...).exits(0).stdout.String(), "a test notification arrived")

	before := listening.logins.String()
	relay := start(t, "run", env...)
	id := mustQuery(t, direct, `SELECT outbox.enqueue('t', 'one')`)
	eventually(t, id, relay.stdout.String)
	eventually(t, before+"admitted", listening.logins.String)
	relay.serves("/", "200 OK")
	awaitNewToken(t, &first.logins, func() {
		_, _ = query(t, direct, `SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()`)
	})
	eventually(t, mustQuery(t, direct, `SELECT outbox.enqueue('t', 'two')`), relay.stdout.String)
	start(t, "trace "+id, env...).exits(0)
	start(t, "pause", env...).exits(0)
	assert.NotContains(t, first.logins.String()+listening.logins.String(), "refused")
	assert.NotContains(t, relay.stderr.String(), "X-Amz")
}

func TestShardsAndFoundDatabasesLogInToRDS(t *testing.T) {
	t.Parallel()
	postgres := testenv.SharedPostgres(t)
	first, shard, other := startRDS(t, postgres, "eu-west-1"), startRDS(t, postgres, "us-east-2"), startRDS(t, postgres, "us-west-1")
	one, two := postgres.NewOutbox(t), postgres.NewOutbox(t)

	env := awsKeys(awsSecret, iam, "RELAY_SINK=stdout", "RELAY_DATABASE_URL="+first.address(databaseIn(t, one)),
		"RELAY_SHARDS_FILE="+fileWith(t, "east="+shard.address(databaseIn(t, two))))
	found := awsKeys(awsSecret, iam, "RELAY_SINK=stdout", "RELAY_DATABASE_URL="+first.address("postgres"),
		"RELAY_DATABASES="+databaseIn(t, one)+"*,"+databaseIn(t, two))
	for _, env := range [][]string{env, found} {
		start(t, "migrate", env...).exits(0)
		start(t, "doctor", env...).exits(0)
		start(t, "list --outbox "+databaseIn(t, two), env...).exits(0)
		relay := start(t, "run", env...)
		for _, direct := range []string{one, two} {
			eventually(t, mustQuery(t, direct, `SELECT outbox.enqueue('t', 'hello')`), relay.stdout.String)
		}
		relay.signal(os.Interrupt).exits(0)
		start(t, "resume --outbox "+databaseIn(t, two), env...).exits(0)
	}
	assert.NotContains(t, first.logins.String()+shard.logins.String(), "refused")

	withPassword := "RELAY_SHARDS_FILE=" + fileWith(t, "west="+other.address("postgres")+"&password=its-own")
	assert.Contains(t, start(t, "doctor", append(env, withPassword)...).exits(3).stdout.String(), "Correct the user and password in the shard west")
}

func TestRelayAndReceiverLogInToMSKAndRDS(t *testing.T) {
	t.Parallel()
	postgres := testenv.SharedPostgres(t)
	direct := postgres.NewOutbox(t)
	env, logins := startMSK(t)
	keys := fileWith(t, "[default]\naws_access_key_id="+awsKeyID+"\naws_secret_access_key=outdated\n")
	env = append(env, noMetadata, "AWS_SHARED_CREDENTIALS_FILE="+keys, "AWS_REGION=us-east-1", "RELAY_KAFKA_AWS_REGION=eu-west-1",
		"RELAY_SINK=kafka", "RELAY_SOURCE=kafka", "RELAY_CONSUMER=billing", "RELAY_KAFKA_TOPICS=t")
	relay := start(t, "run", append(slices.Clone(env), "RELAY_DATABASE_URL="+direct)...)
	mustQuery(t, direct, `SELECT outbox.enqueue('t', 'one')`)
	relay.serves("/readyz", "Access denied")

	require.NoError(t, os.Rename(fileWith(t, "[default]\naws_access_key_id="+awsKeyID+"\naws_secret_access_key="+awsSecret+"\n"), keys))
	start(t, "receive", append(env, iam, "RELAY_DATABASE_URL="+startRDS(t, postgres, "eu-west-2").address(databaseIn(t, direct)))...)
	inbox := receiving{t: t, url: direct}
	inbox.await("1", `SELECT count(*) FROM inbox.parked`)
	awaitNewToken(t, logins, func() {})
	mustQuery(t, direct, `SELECT outbox.enqueue('t', 'two')`)
	inbox.await("2", `SELECT count(*) FROM inbox.parked`)
}

func TestTheDoctorNamesAFailedLoginsCauseAndFix(t *testing.T) {
	t.Parallel()
	instance := startRDS(t, testenv.SharedPostgres(t), "eu-west-1")
	database := []string{iam, "RELAY_SINK=stdout", "RELAY_DATABASE_URL=" + instance.address("postgres")}
	msk, _ := startMSK(t)
	sink := append(slices.Clone(msk), "RELAY_SINK=kafka", "AWS_REGION=eu-west-1")
	source := append(msk, "RELAY_SOURCE=kafka", "RELAY_CONSUMER=c", "RELAY_KAFKA_TOPICS=t", "AWS_REGION=eu-west-1")
	unreachable := []string{"RELAY_KAFKA_SASL_MECHANISM=oauthbearer", "RELAY_KAFKA_OAUTH_TOKEN_URL=http://" + closedAddress(t),
		"RELAY_KAFKA_OAUTH_CLIENT_ID=relay", "RELAY_KAFKA_OAUTH_CLIENT_SECRET=" + awsSecret}
	for _, c := range []struct {
		env, more  []string
		cause, fix string
	}{
		{database, awsKeys("wrong"), "PAM authentication failed", "rds-db:connect"},
		{database, nil, "no AWS credentials", "AWS role"},
		{database, awsKeys(awsSecret, "AWS_PROFILE=missing"), "AWS settings cannot be read", "profile"},
		{database, awsKeys(awsSecret, "RELAY_DATABASE_URL=postgres://postgres@127.0.0.1:"+instance.port), "no AWS region", "AWS_REGION"},
		{database, awsKeys(awsSecret, database[2]+"&password="+awsSecret), "RELAY_DATABASE_URL has a password", "Correct it"},
		{sink, awsKeys("wrong"), "Access denied", "kafka-cluster:Connect"},
		{source, awsKeys("wrong"), "Access denied", "kafka-cluster:Connect"},
		{sink, nil, "no AWS credentials", "AWS role"},
		{source, nil, "no AWS credentials", "AWS role"},
		{sink, unreachable, "the token endpoint at", "RELAY_KAFKA_OAUTH_TOKEN_URL"},
		{source, unreachable, "the token endpoint at", "RELAY_KAFKA_OAUTH_TOKEN_URL"},
	} {
		out := start(t, "doctor", slices.Concat(c.env, c.more, []string{noMetadata, "HOME=" + t.TempDir()})...).exits(3).stdout.String()
		assert.Regexp(t, "FAILURE .*"+regexp.QuoteMeta(c.cause)+".*\n +Fix: .*"+c.fix, out)
		assert.NotRegexp(t, "X-Amz|"+awsSecret, out)
	}
}

// loadKafka connects to nothing. It reads the variables as the destination "audit" does.
func loadKafka(t *testing.T, env string) (*kafkaSettings, error) {
	t.Setenv("RELAY_KAFKA_BROKERS", "broker.invalid:9098")
	for _, entry := range strings.Split(env, ";") {
		name, value, _ := strings.Cut(strings.Replace(strings.Replace(entry, "K_", "RELAY_KAFKA_", 1), "TO_RELAY_", "RELAY_TO_AUDIT_", 1), "=")
		t.Setenv(name, value)
	}
	s := &kafkaSettings{}
	return s, config.To("audit").Load(s)
}

func TestKafkaLoginSettings(t *testing.T) {
	const bearer, msk = "K_SASL_MECHANISM=oauthbearer;", "K_SASL_MECHANISM=aws-msk-iam;"
	const client = bearer + "K_OAUTH_CLIENT_ID=a;K_OAUTH_CLIENT_SECRET=hush;K_OAUTH_TOKEN_URL=https://issuer.invalid"
	for env, want := range map[string]string{
		client:                        "",
		bearer + "K_OAUTH_SCOPE=s":    "expected either RELAY_KAFKA_OAUTH_TOKEN_FILE, or all of",
		"K_OAUTH_TOKEN=hush":          "RELAY_KAFKA_OAUTH_TOKEN is set: expected it only with RELAY_KAFKA_SASL_MECHANISM=oauthbearer",
		client + ";K_OAUTH_TOKEN=t":   "RELAY_KAFKA_OAUTH_TOKEN_URL is set: expected it only with no RELAY_KAFKA_OAUTH_TOKEN",
		client + ";K_SASL_USERNAME=u": "RELAY_KAFKA_SASL_USERNAME is set",
		client + ";K_OAUTH_TOKEN_URL=https://a:hush@issuer.invalid": "with no login in it",
		client + ";K_OAUTH_EXTENSIONS=a=1,auth=hush":                "pair 2 is not valid",
		client + ";K_OAUTH_EXTENSIONS=pool-1":                       "pair 1 is not valid",
		bearer + `K_OAUTH_TOKEN={"access_token":"hush"}`:            "expected an access token alone",
		msk + "K_TLS=false":                                         "without TLS",
		msk + "K_TLS=false;K_BROKERS=localhost:1,[::1]:2":           "",
		msk + "K_AWS_REGION=Ireland":                                "expected a region",
		// What is set for other destinations is no mistake, and a secret goes only to its own issuer.
		client + ";TO_K_OAUTH_TOKEN=t":                                          "",
		client + ";TO_K_SASL_MECHANISM=aws-msk-iam":                             "",
		client + ";TO_" + bearer + "TO_K_OAUTH_TOKEN_URL=https://other.invalid": "RELAY_TO_AUDIT_KAFKA_OAUTH_CLIENT_SECRET",
	} {
		t.Run(env, func(t *testing.T) {
			if _, err := loadKafka(t, env); want == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, want)
				assert.NotContains(t, err.Error(), "hush")
			}
		})
	}

	t.Run("MSK is encrypted unasked", func(t *testing.T) {
		s, _ := loadKafka(t, msk+"K_AWS_REGION=EU-WEST-1")
		login, err := s.login()
		require.NoError(t, err)
		assert.NotNil(t, login.TLS)
	})

	t.Run("as people save them", func(t *testing.T) {
		file := fileWith(t, "old")
		s, _ := loadKafka(t, bearer+"K_OAUTH_TOKEN_FILE="+file+`;K_OAUTH_EXTENSIONS=logicalCluster = lkc-1, extension_identityPoolId='pool-2'`)
		login, err := s.login()
		require.NoError(t, err)
		assert.Equal(t, map[string]string{"logicalCluster": "lkc-1", "identityPoolId": "pool-2"}, login.Extensions)
		for _, text := range []string{"a.b-c_", "\uFEFFa.b-c_\r\n", "\"a.b-c_\"\n", "\n Bearer a.b-c_ \n\n"} {
			require.NoError(t, os.WriteFile(file, []byte(text), 0o600))
			token, _, err := login.Token(t.Context())
			require.NoError(t, err)
			assert.Equal(t, "a.b-c_", token)
		}
	})

	t.Run("a client's id and secret as people save them", func(t *testing.T) {
		file := fileWith(t, "old")
		s, err := loadKafka(t, client+";K_OAUTH_CLIENT_ID=;K_OAUTH_CLIENT_SECRET=;K_OAUTH_CLIENT_ID_FILE="+file+";K_OAUTH_CLIENT_SECRET_FILE="+file)
		require.NoError(t, err)
		for text, want := range map[string]string{
			"hu sh~": "hu sh~", "\uFEFFhush \r\n": "hush", "\"hush\"\n": "hush", "\n\t'hush'\n\n": "hush",
			"\xff\xfeh\x00u\x00": "", "hush\nhush": "", " \n": "",
		} {
			require.NoError(t, os.WriteFile(file, []byte(text), 0o600))
			id, secret, err := s.clientCredentials()
			assert.Equal(t, []string{want, want}, []string{id, secret})
			if want == "" {
				assert.ErrorContains(t, err, "RELAY_KAFKA_OAUTH_CLIENT_SECRET_FILE is not valid")
			}
		}
	})
}
