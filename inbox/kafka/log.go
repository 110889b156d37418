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
	lastWarned sync.Map // by the text, which comes from a fixed set
}

func (l *throttledLog) warn(text string, args ...any) {
	if last, ok := l.lastWarned.Load(text); !ok || time.Since(last.(time.Time)) >= warningInterval {
		l.lastWarned.Store(text, time.Now())
		l.Warn(text, args...)
	}
}

func (l *throttledLog) Level() kgo.LogLevel { return kgo.LogLevelWarn }

func (l *throttledLog) Log(_ kgo.LogLevel, text string, args ...any) { l.warn(text, args...) }
