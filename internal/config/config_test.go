package config

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"math/big"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type sample struct {
	Count  Int      `envconfig:"RELAY_COUNT" default:"4" min:"1" max:"5000"`
	Bytes  Size     `envconfig:"RELAY_BYTES" default:"4MiB" min:"1KiB" max:"1GiB"`
	Keep   Duration `envconfig:"RELAY_KEEP" default:"1s" min:"1ms" max:"30d" words:"forever"`
	Notify Bool     `envconfig:"RELAY_NOTIFY" default:"true"`
	Login  Choice   `envconfig:"RELAY_LOGIN" oneof:"plain,scram-sha-256"`
	Hosts  List     `envconfig:"RELAY_HOSTS" expect:"hosts"`
	Label  Text     `envconfig:"RELAY_LABEL" expect:"a name" max:"8"`
	Addr   Address  `envconfig:"RELAY_ADDR"`
	URL    Secret   `envconfig:"RELAY_DATABASE_URL" expect:"a URL"`
}

func (s *sample) values() map[string]any {
	return map[string]any{
		"COUNT": s.Count.Value, "BYTES": s.Bytes.Value, "KEEP": s.Keep.Value, "NOTIFY": s.Notify.Value,
		"LOGIN": s.Login.Value, "HOSTS": s.Hosts.Value, "LABEL": s.Label.Value, "ADDR": s.Addr.Value,
	}
}

func loadWith(t *testing.T, name, text string) (*sample, error) {
	t.Setenv("RELAY_"+name, text)
	defer t.Setenv("RELAY_"+name, "")
	var s sample
	return &s, Load(&s)
}

func TestAListOfNamesTakesNoComment(t *testing.T) {
	for text, want := range map[string][]string{
		"a b, 'C',\r\nd,\r": {"a b", "C", "d"}, "a,b # both": nil, "a, # b": nil, "a\rRELAY_SINK=stdout": nil, ",": nil,
	} {
		t.Setenv("RELAY_NAMES", text)
		var s struct {
			Names List `envconfig:"RELAY_NAMES" form:"names"`
		}
		assert.Equal(t, want == nil, Load(&s) != nil, text)
		assert.Equal(t, want, s.Names.Value)
	}
}

func writeFile(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestValuesAsPeopleTypeThem(t *testing.T) {
	const week = 7 * 24 * time.Hour
	for name, cases := range map[string]map[string]any{
		"COUNT":  {"": 4, "1": 1, "010": 10, "5,000": 5000, "1_000": 1000},
		"BYTES":  {"": 4 << 20, "1024": 1024, "512 kib": 512 << 10, "4Mi": 4 << 20, "1.5MB": 1_500_000, "1,048,576": 1 << 20},
		"KEEP":   {"": time.Second, "7d": week, "7D": week, "7 days": week, "1w": week, "1h 30min": 90 * time.Minute, "500MS": time.Second / 2, "0.5s": time.Second / 2},
		"NOTIFY": {"": true, "Yes": true, "ON": true, "1": true, "fAlSe": false, "no": false, "Off": false, "0": false},
		"LOGIN":  {"": "", "PLAIN": "plain", "SCRAM_SHA_256": "scram-sha-256"},
		"HOSTS":  {"a:1": []string{"a:1"}, "a:1, b:2 ,": []string{"a:1", "b:2"}},
		"LABEL":  {"MiXed": "MiXed", "12345678": "12345678"},
		"ADDR":   {"OFF": "", "9464": "127.0.0.1:9464", ":9464": ":9464", "[::1]:0": "[::1]:0"},
	} {
		for text, want := range cases {
			for _, form := range []string{text, text + "\r", "  " + text + " ", `"` + text + `"` + "\r", "'" + text + "'", `" ` + text + ` "`} {
				s, err := loadWith(t, name, form)
				require.NoError(t, err, "%s=%q", name, form)
				assert.Equal(t, want, s.values()[name], "%s=%q", name, form)
			}
		}
	}
	s, err := loadWith(t, "KEEP", "Forever")
	require.NoError(t, err)
	assert.Equal(t, "forever", s.Keep.Word)
	s, err = loadWith(t, "HOSTS", `"a", "b"`)
	require.NoError(t, err)
	assert.Equal(t, []string{"a", "b"}, s.Hosts.Value)
}

func TestBadValuesSayWhatIsExpected(t *testing.T) {
	for name, c := range map[string]struct {
		expected string
		texts    []string
	}{
		"COUNT":  {"a whole number from 1 to 5000", []string{"0", "5001", "1,5", "1.000", "0x10", "4 # note", "99999999999999999999"}},
		"BYTES":  {"a size from 1KiB to 1GiB", []string{"4", "1,5MB", "-1MiB", "2GiB", "16EiB", "lots"}},
		"KEEP":   {"a duration from 1ms to 30d, or forever", []string{"0", "0s", "30", "-1s", "31d", "6M", "1 month", "999999999d"}},
		"NOTIFY": {"true or false", []string{"maybe"}},
		"LOGIN":  {"one of plain, scram-sha-256", []string{"gssapi"}},
		"LABEL":  {"a name of up to 8 bytes", []string{"1234567é", "eu # x"}},
		"ADDR":   {"host:port, or off", []string{"on", "localhost", ":65536", "http://localhost:1"}},
	} {
		for _, text := range c.texts {
			_, err := loadWith(t, name, text)
			require.EqualError(t, err, "RELAY_"+name+` is "`+text+`": expected `+c.expected)
		}
	}
	_, err := loadWith(t, "LOGIN", "amqp://u:hunter2@host")
	require.EqualError(t, err, "RELAY_LOGIN is not valid: expected one of plain, scram-sha-256")
}

func TestNamesWithoutThePrefixAreNotRead(t *testing.T) {
	t.Setenv("COUNT", "9")
	s, err := loadWith(t, "LABEL", "")
	require.NoError(t, err)
	assert.Equal(t, 4, s.Count.Value)
}

func TestASecretFileIsReadEachTime(t *testing.T) {
	path := writeFile(t, "\uFEFF 'first' \r\n")
	s, err := loadWith(t, "DATABASE_URL_FILE", path+"\r")
	require.NoError(t, err)
	value, err := s.URL.Read()
	require.NoError(t, err)
	assert.Equal(t, " 'first' ", value)

	require.NoError(t, os.WriteFile(path, []byte("postgres://new:second@127.0.0.1/db\n"), 0o600))
	var conn pgx.ConnConfig
	require.NoError(t, s.URL.RefreshLogin(t.Context(), &conn))
	assert.Equal(t, "new second", conn.User+" "+conn.Password)

	for content, want := range map[string]string{"\n": "names an empty file", strings.Repeat("x", 1<<20+1): "up to 1MiB"} {
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		require.ErrorContains(t, s.URL.RefreshLogin(t.Context(), &conn), want)
	}

	t.Setenv("RELAY_DATABASE_URL", "x")
	_, err = loadWith(t, "DATABASE_URL_FILE", path)
	require.ErrorContains(t, err, "RELAY_DATABASE_URL and RELAY_DATABASE_URL_FILE are both set")
}

func TestDatabaseAddresses(t *testing.T) {
	for _, text := range []string{
		"postgres://u:p%40%2Fss@127.0.0.1/db",
		"postgresql://u:p%40%2Fss@127.0.0.1:1,[::1]:2/db?sslmode=disable&pool_max_conns=3",
		"postgres://127.0.0.1/db?user=me@example&password=p%40%2Fss",
		"host=127.0.0.1 dbname=db password='p@/ss'",
	} {
		s, err := loadWith(t, "DATABASE_URL", text)
		require.NoError(t, err)
		_, conn, err := s.URL.Postgres()
		require.NoError(t, err, text)
		assert.Equal(t, "127.0.0.1 db p@/ss", conn.Host+" "+conn.Database+" "+conn.Password)
	}

	for _, text := range []string{
		"postgres://u:hunter2@127.0.0.1:port/db",
		"postgres://u:hunter2%zz@127.0.0.1/db",
		"postgres://u:12/hunter2@127.0.0.1/db",
		"postgres://u:12/hunter2=@127.0.0.1/db",
		"postgres://u:12/x?hunter2=@127.0.0.1/db",
		"postgres://u:x@hunter2@127.0.0.1/db",
		"postgres://u:x@hunter2/y@127.0.0.1/db",
		"postgres://127.0.0.1/db?password=hunter2&sslmode=bad",
		"postgress://u:hunter2@127.0.0.1/db?sslmode=disable",
		"jdbc:postgresql://127.0.0.1/db?password=hunter2",
		"u:hunter2@127.0.0.1/db",
		"host=127.0.0.1 password = hunter2 port=x",
		"host=127.0.0.1 password='hunter2",
	} {
		s, err := loadWith(t, "DATABASE_URL", text)
		require.NoError(t, err)
		_, _, err = s.URL.Postgres()
		if assert.ErrorContains(t, err, "RELAY_DATABASE_URL is not valid", text) {
			assert.NotContains(t, err.Error(), "hunter2")
		}
	}

	s, err := loadWith(t, "DATABASE_URL_FILE", "postgres://u:hunter2@127.0.0.1/db")
	require.NoError(t, err)
	_, _, err = s.URL.Postgres()
	require.EqualError(t, err, "RELAY_DATABASE_URL_FILE: expected the path of a readable file: no such file or directory")
}

// selfSigned returns a certificate and its key in one PEM text.
func selfSigned(t *testing.T, serial int64) string {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(serial)}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})) +
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
}

func TestTLS(t *testing.T) {
	var files struct {
		CA   Text `envconfig:"RELAY_CA"`
		Cert Text `envconfig:"RELAY_CERT"`
		Key  Text `envconfig:"RELAY_KEY"`
	}
	path := writeFile(t, selfSigned(t, 1))
	t.Setenv("RELAY_CA", writeFile(t, "not PEM"))
	t.Setenv("RELAY_CERT", path)
	require.NoError(t, Load(&files))
	_, err := TLS(&files.CA, &files.Cert, &files.Key)
	require.ErrorContains(t, err, "RELAY_CA: expected a file with a PEM certificate")
	require.ErrorContains(t, err, "RELAY_CERT and RELAY_KEY: expected both or neither")

	t.Setenv("RELAY_CA", path)
	t.Setenv("RELAY_KEY", path)
	require.NoError(t, Load(&files))
	config, err := TLS(&files.CA, &files.Cert, &files.Key)
	require.NoError(t, err)
	assert.NotNil(t, config.RootCAs)

	require.NoError(t, os.WriteFile(path, []byte(selfSigned(t, 2)), 0o600))
	renewed, err := config.GetClientCertificate(nil)
	require.NoError(t, err)
	assert.EqualValues(t, 2, renewed.Leaf.SerialNumber.Int64())
}

func TestStrangers(t *testing.T) {
	for _, entry := range []string{
		"RELAY_DB_URL=x", "RELAY_NOTFY=x", "relay_count=1", "RELAY_ADDR_PORT=80", "RELAY_DATABASE_URL_FILE=x", "RELAYED=x",
		"RELAY_SERVICE_HOST=x", "RELAY_SERVICE_PORT=1", "RELAY_SERVICE_PORT_HTTP=1", "RELAY_PORT=tcp://x:1",
		"RELAY_PORT_9464_TCP=tcp://x:1", "RELAY_PORT_9464_TCP_ADDR=x", "RELAY_METRICS_SERVICE_HOST=x",
	} {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
	assert.Equal(t, []Stranger{
		{"RELAY_ADDR_PORT", "RELAY_ADDR"}, {"RELAY_DB_URL", "RELAY_DATABASE_URL"},
		{"RELAY_NOTFY", "RELAY_NOTIFY"}, {"relay_count", "RELAY_COUNT"},
	}, Strangers(Section{Group: &sample{}}))
}
