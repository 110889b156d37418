package webhook

import (
	"sync"
	"time"
)

const (
	maxSuspects = 10_000
	// A success speaks for the endpoint this long. With the default waits that
	// is too short to kill a lone message that met the start of an outage.
	trustSuccess = time.Minute
)

// history tells a message that fails by itself from an endpoint that fails
// for all. It spans calls, since light traffic has one message in each.
type history struct {
	mu       sync.Mutex
	worked   time.Time // the latest start of a request that succeeded
	last     failure
	previous failure // the last of any other message
	suspects map[string]suspect
}

type failure struct {
	id string
	at time.Time
}

// suspect is a message that has failed, and has not succeeded since.
type suspect struct {
	tries   int
	strikes int // tries in which it was singled out
	judged  time.Time
	alone   bool // no other message failed between its last two tries
}

// note takes each answer as it comes.
func (h *history) note(id string, a answer) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch a.kind {
	case accepted:
		delete(h.suspects, id)
		if a.began.After(h.worked) {
			h.worked = a.began
		}
	case rejected:
	default:
		if id != h.last.id {
			h.previous = h.last
		}
		h.last = failure{id, time.Now()}
	}
}

// accuse counts a failure in the call that began then. The message is singled
// out if another has succeeded since its last try, or beside its first. It
// stays so for a while if no other fails, since retries can outpace traffic.
func (h *history) accuse(id string, began time.Time) (s suspect, singledOut bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	s, known := h.suspects[id]
	if known {
		began = s.judged
	} else if h.suspects == nil || len(h.suspects) >= maxSuspects {
		h.suspects = map[string]suspect{} // forgetting only spares a message one charge
	}
	other := h.last
	if other.id == id {
		other = h.previous
	}
	still := s.strikes > 0 && other.at.Before(h.worked) && time.Since(h.worked) < trustSuccess
	if singledOut = !h.worked.Before(began) || still; singledOut {
		s.strikes++
	}
	s.tries, s.judged, s.alone = s.tries+1, time.Now(), other.at.Before(began)
	h.suspects[id] = s
	return s, singledOut
}
