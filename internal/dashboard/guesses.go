package dashboard

import (
	"crypto/sha256"
	"hash/maphash"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const (
	// An address has this many wrong guesses at once, and then one in each interval.
	freeGuesses   = 5
	guessInterval = time.Second
	// longestTurn is how long a guess waits for its turn. One that would wait longer is not looked at.
	longestTurn = 3 * time.Second
	// mostKnown bounds the sessions that need no turn.
	mostKnown = 1000
)

// throttle slows down the guesses of each address. A right one waits like a wrong one,
// or its speed would give it away. Addresses share a fixed number of slots, which
// bounds both the memory and the guesses of all together.
type throttle struct {
	mu    sync.Mutex
	slots [1024]struct {
		busyUntil time.Time
		lastWrong [sha256.Size]byte
	}
}

var slotSeed = maphash.MakeSeed()

// try calls check when it is the turn of the request's address. The same wrong guess
// again tells nothing new, so a browser with an old session uses up no turns.
func (t *throttle) try(r *http.Request, guess [sha256.Size]byte, check func() bool) (right, tried bool) {
	slot := &t.slots[maphash.Comparable(slotSeed, peerOf(r))%uint64(len(t.slots))]
	t.mu.Lock()
	ahead := max(0, time.Until(slot.busyUntil))
	delay := ahead - (freeGuesses-1)*guessInterval
	if again := slot.lastWrong == guess; again || delay > longestTurn {
		t.mu.Unlock()
		return false, again
	}
	slot.busyUntil = time.Now().Add(ahead + guessInterval)
	t.mu.Unlock()

	if delay > 0 && wait.For(r.Context(), delay) != nil {
		return false, false
	}
	right = check()
	t.mu.Lock()
	defer t.mu.Unlock()
	if right {
		slot.busyUntil = slot.busyUntil.Add(-guessInterval)
	} else {
		slot.lastWrong = guess
	}
	return right, true
}

// peerOf is the peer's address, or its /64, which one machine may have to itself.
// Headers that name another address are the guesser's to write.
func peerOf(r *http.Request) netip.Prefix {
	peer, _ := netip.ParseAddrPort(r.RemoteAddr)
	address := peer.Addr().Unmap().WithZone("")
	prefix, _ := address.Prefix(min(64, address.BitLen()))
	return prefix
}

// gate checks tokens, and sessions, since a forged one is a guess at the token too.
// The two take turns apart, and a session that was right once needs none, so that
// a stranger behind the same proxy cannot keep out those who are signed in.
type gate struct {
	tokens, sessions throttle

	mu    sync.Mutex
	known map[[sha256.Size]byte]bool
}

func guessOf(token, presented string) [sha256.Size]byte {
	return sha256.Sum256([]byte(token + "\x00" + presented))
}

// isToken reports tried as false if the address has guessed too much to be heard.
func (g *gate) isToken(r *http.Request, token, presented string) (right, tried bool) {
	// Comparing digests hides the token's length as well as its letters.
	guess := guessOf(token, presented)
	return g.tokens.try(r, guess, func() bool { return token != "" && guess == guessOf(token, token) })
}

// nameIn returns the name in a session that is genuine and current, or "".
func (g *gate) nameIn(r *http.Request, token, session string) string {
	guess := guessOf(token, session)
	g.mu.Lock()
	known := g.known[guess]
	g.mu.Unlock()
	if !known {
		if right, _ := g.sessions.try(r, guess, func() bool { return unseal(token, session) != "" }); !right {
			return ""
		}
		g.remember(token, session)
	}
	return unseal(token, session)
}

func (g *gate) remember(token, session string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.known == nil || len(g.known) >= mostKnown {
		g.known = map[[sha256.Size]byte]bool{}
	}
	g.known[guessOf(token, session)] = true
}
