package mqtt

import (
	"slices"
	"sync"
)

const maxFatalTopics = 4096

// fatalTopics are those whose last message broke the connection. Their next
// ones go last and alone, where they delay and duplicate no others.
type fatalTopics struct {
	mu     sync.Mutex
	topics map[string]bool
}

// add starts afresh when there are too many, which costs only time and duplicates.
func (t *fatalTopics) add(topic string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.topics == nil || len(t.topics) == maxFatalTopics {
		t.topics = map[string]bool{}
	}
	t.topics[topic] = true
}

func (t *fatalTopics) remove(topic string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.topics, topic)
}

// pick takes the next round from todo, and reports whether its topic is fatal.
func (t *fatalTopics) pick(todo []flight, window int) (round, rest []flight, fatal bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	rest = slices.DeleteFunc(todo, func(f flight) bool {
		take := len(round) < window && !t.topics[f.Topic]
		if take {
			round = append(round, f)
		}
		return take
	})
	if len(round) == 0 {
		return rest[:1], rest[1:], true
	}
	return round, rest, false
}
