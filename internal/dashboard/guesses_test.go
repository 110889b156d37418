package dashboard

import (
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// fill leaves no address a turn, as a flood of guesses would.
func (t *throttle) fill() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range t.slots {
		t.slots[i].busyUntil = time.Now().Add(time.Hour)
	}
}

func TestWrongGuessesTakeTurns(t *testing.T) {
	from := &http.Request{RemoteAddr: "192.0.2.1:1234"}
	for way, guess := range map[string]func(g *gate, token string) bool{
		"token": func(g *gate, token string) bool { right, _ := g.isToken(from, testToken, token); return right },
		"session": func(g *gate, token string) bool {
			return g.nameIn(from, testToken, seal(token, "x", time.Now().Add(time.Hour))) != ""
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			g, start := new(gate), time.Now()
			for range 100 {
				assert.True(t, guess(g, testToken), way)
				assert.False(t, guess(g, "the token before"), way)
			}
			assert.Zero(t, time.Since(start), "%s: neither a right one nor an old one is slowed", way)
			for n := range 64 {
				assert.False(t, guess(g, fmt.Sprint(n)), way)
			}
			assert.Equal(t, time.Minute, time.Since(start), way)
			assert.True(t, guess(g, testToken), way)
			assert.Equal(t, time.Minute+guessInterval, time.Since(start), "%s: a right one waits as long", way)
		})
	}
}

func TestGuessesAtOnceAreNotAllHeard(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g gate
		var heard atomic.Int64
		var guessers sync.WaitGroup
		for n := range 1000 {
			guessers.Go(func() {
				// One machine has a /64, and any port.
				if _, tried := g.isToken(&http.Request{RemoteAddr: fmt.Sprintf("[2001:db8::%x]:%d", n, n)}, testToken, fmt.Sprint(n)); tried {
					heard.Add(1)
				}
			})
		}
		guessers.Wait()
		assert.EqualValues(t, freeGuesses+longestTurn/guessInterval, heard.Load())
	})
}
