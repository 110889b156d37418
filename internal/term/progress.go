package term

import (
	"fmt"
	"io"
	"os"
	"sync"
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
	mu         sync.Mutex
	text       string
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
	p := &Progress{text: text, stop: make(chan struct{}), done: make(chan struct{})}
	go func() {
		defer close(p.done)
		started, ticker := time.Now(), time.NewTicker(every)
		defer ticker.Stop()
		for {
			select {
			case <-p.stop:
				_, _ = io.WriteString(w, end)
				return
			case <-ticker.C:
				p.mu.Lock()
				text := p.text
				p.mu.Unlock()
				_, _ = fmt.Fprintf(w, format, Line(text), Duration(time.Since(started).Round(time.Second)))
			}
		}
	}()
	return p
}

// Set changes the text.
func (p *Progress) Set(text string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.text = text
}

// Stop ends the display.
func (p *Progress) Stop() {
	close(p.stop)
	<-p.done
}
