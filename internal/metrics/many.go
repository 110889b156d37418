package metrics

import (
	"compress/gzip"
	"io"
	"log/slog"
	"net/http"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"github.com/outboxrelay/outbox-relay/internal/engine"
)

// maxScrapes is how many scrapes are answered at once. More wait.
const maxScrapes = 4

// Outbox has an engine for each destination, or none while it cannot be served.
type Outbox struct {
	Name    string
	Engines []*engine.Engine
}

// Many describes a process with any number of outboxes and destinations.
type Many struct {
	// Outboxes is called for each scrape. Neither it nor its engines may ask a database.
	Outboxes     func() []Outbox
	Destinations []string
	// Several adds the label outbox.
	Several bool
	// Process has the metrics that belong to no outbox.
	Process prometheus.Gatherer
	Log     *slog.Logger
}

// Handler answers scrapes. It builds and writes one family at a time, where promhttp
// would hold them all, which for thousands of outboxes is tens of megabytes a scrape.
func (m Many) Handler() http.Handler {
	turns := make(chan struct{}, maxScrapes)
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		select {
		case turns <- struct{}{}:
			defer func() { <-turns }()
		case <-request.Context().Done():
			return
		}
		if err := m.answer(w, request.Header); err != nil {
			m.Log.Warn("a scrape failed", "error", err)
			panic(http.ErrAbortHandler) // so that a part does not pass for the whole
		}
	})
}

func (m Many) answer(w http.ResponseWriter, request http.Header) error {
	format := expfmt.NegotiateAccept(request, expfmt.DefaultAcceptedFormats()...)
	w.Header().Set("Content-Type", string(format))
	if !strings.Contains(request.Get("Accept-Encoding"), "gzip") {
		return m.write(w, format)
	}
	w.Header().Set("Content-Encoding", "gzip")
	compressed, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // the level is valid
	if err := m.write(compressed, format); err != nil {
		return err
	}
	return compressed.Close()
}

func (m Many) write(w io.Writer, format expfmt.Format) error {
	labels, readings := m.read()
	gatherers := []prometheus.Gatherer{m.Process}
	for _, f := range families {
		registry := prometheus.NewRegistry()
		registry.MustRegister(oneFamily{f, f.describe(nil, labels...), readings})
		gatherers = append(gatherers, registry)
	}
	encoder := expfmt.NewEncoder(w, format)
	for _, gatherer := range gatherers {
		gathered, err := gatherer.Gather()
		if err != nil {
			return err
		}
		for _, f := range gathered {
			if err := encoder.Encode(f); err != nil {
				return err
			}
		}
	}
	return nil
}

// read returns the names of the readings' labels too.
func (m Many) read() (labels []string, readings []reading) {
	labels = []string{"destination"}
	if m.Several {
		labels = append(labels, "outbox")
	}
	outboxes := m.Outboxes()
	if !m.Several && len(outboxes) == 0 {
		outboxes = []Outbox{{}} // the only one is missing, or not yet found
	}
	readings = make([]reading, 0, len(outboxes)*len(m.Destinations))
	for _, outbox := range outboxes {
		for _, e := range outbox.Engines {
			r := read(e)
			r.labels = []string{r.Destination, outbox.Name}[:len(labels)]
			readings = append(readings, r)
		}
		if len(outbox.Engines) == 0 {
			for _, destination := range m.Destinations {
				readings = append(readings, reading{labels: []string{destination, outbox.Name}[:len(labels)]})
			}
		}
	}
	return labels, readings
}

type oneFamily struct {
	family
	description *prometheus.Desc
	readings    []reading
}

func (f oneFamily) Describe(ch chan<- *prometheus.Desc) { ch <- f.description }

func (f oneFamily) Collect(ch chan<- prometheus.Metric) {
	for i := range f.readings {
		if r := &f.readings[i]; r.served || f.always {
			f.collect(r, series{ch, f.description, r.labels})
		}
	}
}
