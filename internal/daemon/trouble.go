package daemon

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"
)

const logInterval = 30 * time.Second

var errNotReached = errors.New("not reached yet")

// trouble is the latest result of something that is tried again and again. It is safe for concurrent use.
type trouble struct {
	mu     sync.Mutex
	err    error
	logged time.Time
}

// note logs a failure when it begins and then now and again, and its end.
func (t *trouble) note(log *slog.Logger, doing string, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case errors.Is(err, context.Canceled):
		return
	case err != nil && time.Since(t.logged) >= logInterval:
		t.logged = time.Now()
		log.Error(doing+" failed; trying again", "error", err)
	case err == nil && !t.logged.IsZero():
		t.logged = time.Time{}
		log.Info(doing + " works again")
	}
	t.err = err
}

func (t *trouble) get() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.err
}

// absences are outboxes that the settings ask for and that are not there to be served.
type absences struct {
	logged map[string]time.Time
}

// note logs each when it goes missing, and then now and again.
func (a *absences) note(log *slog.Logger, absent []Outbox) {
	logged := map[string]time.Time{}
	for _, o := range absent {
		if logged[o.Name] = a.logged[o.Name]; time.Since(logged[o.Name]) >= logInterval {
			logged[o.Name] = time.Now()
			log.Error("an outbox cannot be served", "outbox", o.Name, "error", o.Err)
		}
	}
	a.logged = logged
}
