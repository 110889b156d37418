package term

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTextCannotActOnATerminal(t *testing.T) {
	for text, want := range map[string]string{
		"plain, größer, 注文 \uFFFD": "plain, größer, 注文 \uFFFD",
		"\x1b[2J\r\x00\x7f":        `\x1b[2J\r\x00\x7f`,
		"\u009b\u202e\u2028":       `\u009b\u202e\u2028`,
		"\x9b\xff":                 `\x9b\xff`,
		"a\n\tb":                   `a\n\tb`,
	} {
		assert.Equal(t, want, Line(text))
	}
	assert.Equal(t, "a\n\tb\\r", Block("a\n\tb\r"))
	assert.Equal(t, "äö…", Cut("äöüß", 3))
	assert.Equal(t, "äöü", Cut("äöü", 3))

	var out bytes.Buffer
	table := NewTable(&out, "A", "B")
	table.Row("x\ty", "")
	require.NoError(t, table.Flush())
	assert.Equal(t, "A     B\nx\\ty  -\n", out.String())
}

func TestJSONEscapesMoreAndMeansTheSame(t *testing.T) {
	const text = "<ä>\x1b\x7f\u009b\u202e\U000E0041"
	var out bytes.Buffer
	require.NoError(t, JSON(&out, text))
	assert.Equal(t, `"<ä>\u001b\u007f\u009b\u202e\udb40\udc41"`+"\n", out.String())
	var back string
	require.NoError(t, json.Unmarshal(out.Bytes(), &back))
	assert.Equal(t, text, back)
}

func TestAShellReadsAWordBack(t *testing.T) {
	for _, text := range []string{"", "orders.eu", "a b", "it's", "$HOME;*", `back\n`, "line\n'\\\x1b"} {
		out, err := exec.CommandContext(t.Context(), "bash", "-c", "printf '[%s]' "+Word(text)).Output()
		require.NoError(t, err, text)
		assert.Equal(t, "["+text+"]", string(out))
		assert.Equal(t, Word(text), Line(Word(text)))
	}
}

func TestDuration(t *testing.T) {
	for d, want := range map[time.Duration]string{
		-time.Hour: "0s", 250 * time.Millisecond: "250ms", 59999 * time.Millisecond: "59s",
		185 * time.Second: "3m5s", time.Hour + time.Second: "1h", 52 * time.Hour: "2d4h",
	} {
		assert.Equal(t, want, Duration(d))
	}
}

func TestProgressShowsItsLatestText(t *testing.T) {
	r, w := io.Pipe()
	p := startProgress(w, "first", time.Millisecond, "%s|%.0s\n", "end\n")
	lines := bufio.NewScanner(r)
	skipTo := func(want string) {
		for n := 0; lines.Scan() && lines.Text() != want; n++ {
			require.Less(t, n, 10_000, want)
		}
	}
	skipTo("first|")
	p.Set("second\r")
	skipTo(`second\r|`)
	go p.Stop()
	skipTo("end")
}
