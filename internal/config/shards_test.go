package config

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

func shardsOf(t *testing.T, content string) ([]Shard, error) {
	t.Setenv("RELAY_SHARDS_FILE", writeFile(t, content))
	var s struct {
		File Text `envconfig:"RELAY_SHARDS_FILE"`
	}
	require.NoError(t, Load(&s))
	return Shards(&s.File)
}

func TestShardsAreReadAsPeopleSaveThem(t *testing.T) {
	const eu, us = "postgres://u:p%23@127.0.0.1:1/shop?sslmode=disable", "host=127.0.0.1 password='a #b' dbname=shop"
	const plain = "eu=" + eu + "\nus-1=" + us + "\n"
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plain)
	require.NoError(t, err)
	for _, content := range []string{
		plain, wide, "\uFEFF" + plain, strings.Replace(plain, " ", "\u00A0", 1),
		"eu=" + eu + "\r\nus-1=" + us,
		"eu=" + eu + "\rus-1=" + us + "\r",
		"# it's the list\n\n  eu = " + eu + " # the first\n\nexport us-1=\"" + us + "\" # isn't it\n",
	} {
		shards, err := shardsOf(t, content)
		require.NoError(t, err, "%q", content)
		assert.Equal(t, []Shard{{"eu", eu}, {"us-1", us}}, shards, "%q", content)
	}
	shards, err := shardsOf(t, "# none yet\n")
	require.NoError(t, err)
	assert.Empty(t, shards)
}

func TestABadShardIsNamedByItsLineAlone(t *testing.T) {
	for line, want := range map[string]string{
		"postgres://u:hunter2@127.0.0.1/shop?sslmode=disable": "expected name=URL",
		"host=127.0.0.1 password=hunter2":                     "expected name=URL",
		"us: postgres://u:hunter2@127.0.0.1":                  "expected name=URL",
		"a/b=postgres://u:hunter2@127.0.0.1":                  "expected name=URL",
		"us=":                                                 "expected name=URL",
		"eu=postgres://u:hunter2@127.0.0.1":                   "each name once",
		"us=postgres://u:1/hunter2@127.0.0.1":                 "percent-encoded",
	} {
		shards, err := shardsOf(t, "eu=postgres://127.0.0.1\n"+line)
		require.ErrorContains(t, err, "RELAY_SHARDS_FILE: line 2 ", line)
		assert.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "hunter2")
		assert.Empty(t, shards, "a part of the list would let the other servers go")
	}
}
