package term

import (
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/term"
)

// IsTerminal reports whether a reader or writer is a terminal.
func IsTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// Progress shows what long work is doing: at a terminal on one line that
// changes, elsewhere as a line every five seconds. Short work shows nothing.
type Progress struct {
	text       atomic.Value // a string
	stop, done chan struct{}
}

// StartProgress starts with a text. The caller must call Stop.
func StartProgress(w io.Writer, text string) *Progress {
	const eraseLine = "\r\x1b[K"
	if IsTerminal(w) {
		return startProgress(w, text, 500*time.Millisecond, eraseLine+"%s (%s)", eraseLine)
	}
	return startProgress(w, text, 5*time.Second, "%s (%s)\n", "")
}

func startProgress(w io.Writer, text string, every time.Duration, format, end string) *Progress {
	p := &Progress{stop: make(chan struct{}), done: make(chan struct{})}
	p.Set(text)
	go func() {
		defer close(p.done)
		for started, ticks := time.Now(), time.Tick(every); ; {
			select {
			case <-p.stop:
				_, _ = io.WriteString(w, end)
				return
			case <-ticks:
				_, _ = fmt.Fprintf(w, format, Line(p.text.Load().(string)), Duration(time.Since(started).Round(time.Second)))
			}
		}
	}()
	return p
}

// Set changes the text.
func (p *Progress) Set(text string) { p.text.Store(text) }

// Stop ends the display.
func (p *Progress) Stop() {
	close(p.stop)
	<-p.done
}
