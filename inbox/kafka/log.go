package kafka

import (
	"log/slog"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const warningInterval = 30 * time.Second

// throttledLog keeps an outage from flooding the log. It is the client's logger
// too, since nothing else tells of a broker that cannot be reached.
type throttledLog struct {
	*slog.Logger
	lastLogged sync.Map // by the subject: a fixed text, a topic or a partition
}

// isDue reports whether the subject may be logged now.
func (l *throttledLog) isDue(subject any) bool {
	if last, ok := l.lastLogged.Load(subject); ok && time.Since(last.(time.Time)) < warningInterval {
		return false
	}
	l.lastLogged.Store(subject, time.Now())
	return true
}

func (l *throttledLog) warn(text string, args ...any) {
	if l.isDue(text) {
		l.Warn(text, args...)
	}
}

func (l *throttledLog) Level() kgo.LogLevel { return kgo.LogLevelWarn }

func (l *throttledLog) Log(_ kgo.LogLevel, text string, args ...any) { l.warn(text, args...) }
