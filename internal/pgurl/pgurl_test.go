package pgurl

import (
	"crypto/tls"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOptionsReachTLSAndTheLookup(t *testing.T) {
	config, err := Parse("host=a.test,b.test hostaddr=127.0.0.1,127.0.0.2 sslmode=verify-full ssl_min_protocol_version=TLSv1.3 search_path=x")
	require.NoError(t, err)
	conn := config.ConnConfig
	assert.Equal(t, map[string]string{"search_path": "x"}, conn.RuntimeParams)
	second := conn.Fallbacks[0]
	assert.Equal(t, "b.test", second.TLSConfig.ServerName)
	assert.Equal(t, []uint16{tls.VersionTLS13, tls.VersionTLS13}, []uint16{conn.TLSConfig.MinVersion, second.TLSConfig.MinVersion})
	addresses, err := conn.LookupFunc(t.Context(), second.Host)
	require.NoError(t, err)
	assert.Equal(t, []string{"127.0.0.2"}, addresses)

	for _, text := range []string{"hostaddr=127.0.0.1 sslmode=require", "postgres:///db?hostaddr=127.0.0.1&sslmode=require"} {
		config, err = Parse(text)
		require.NoError(t, err)
		assert.NotNil(t, config.ConnConfig.TLSConfig, text)
	}
}

func TestAPasswordMayLookLikeAnOption(t *testing.T) {
	config, err := Parse("host=127.0.0.1 password='a password=b' options='-c app.password=c'")
	require.NoError(t, err)
	assert.Equal(t, "a password=b", config.ConnConfig.Password)
}

func TestVariablesStandInForAbsentOptions(t *testing.T) {
	for _, variable := range []string{"PGSSLCRL", "PGSSLCRLDIR", "PGSSLMINPROTOCOLVERSION", "PGSSLMAXPROTOCOLVERSION", "PGGSSENCMODE", "PGREQUIREPEER", "PGHOSTADDR"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, "require")
			_, err := Parse("host=a.test")
			assert.ErrorContains(t, err, variable)
		})
	}

	t.Setenv("PGGSSENCMODE", "require")
	t.Setenv("PGSSLMINPROTOCOLVERSION", "TLSv1.3")
	t.Setenv("PGHOSTADDR", "127.0.0.2")
	for _, text := range []string{"host=a.test sslmode=require gssencmode=disable", "postgres:///db?sslmode=require&gssencmode=disable"} {
		config, err := Parse(text)
		require.NoError(t, err)
		conn := config.ConnConfig
		assert.Empty(t, conn.RuntimeParams)
		require.NotNil(t, conn.TLSConfig)
		assert.EqualValues(t, tls.VersionTLS13, conn.TLSConfig.MinVersion)
		addresses, err := conn.LookupFunc(t.Context(), conn.Host)
		require.NoError(t, err)
		assert.Equal(t, []string{"127.0.0.2"}, addresses)
	}
}
