package dashboard

import (
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"time"
)

// A chart is drawn in a box of this many units, which the page stretches.
const (
	chartSteps  = 150
	chartHeight = 100
)

// series is one line of a chart: a value for each step, or NaN where there is none.
type series struct {
	name, color string
	values      []float64
}

type chart struct {
	ID, Title, Note string
	Ticks           [3]string // from the top
	Since, Midway   string
	End, Step       int64 // in milliseconds, for the script's readout
	Empty           bool
	Lines           []line
}

type line struct {
	Name, Color, Path, Latest string
	Readouts                  string // a JSON array with a text for each step
}

func drawChart(id, title, note string, w window, format func(float64) string, all ...series) chart {
	c := chart{
		ID: id, Title: title, Note: note, Empty: true, End: w.end.UnixMilli(), Step: w.step().Milliseconds(),
		Since: span(w.length.Seconds()) + " ago", Midway: figure(w.length.Minutes()/2) + " min ago",
	}
	highest := 0.0
	for _, s := range all {
		for _, v := range s.values {
			if !math.IsNaN(v) {
				highest, c.Empty = max(highest, v), false
			}
		}
	}
	top := roundUp(highest)
	c.Ticks = [3]string{format(top), format(top / 2), "0"}
	for _, s := range all {
		c.Lines = append(c.Lines, drawLine(s, top, format))
	}
	return c
}

func drawLine(s series, top float64, format func(float64) string) line {
	var path strings.Builder
	readouts := make([]string, len(s.values))
	for i, v := range s.values {
		if math.IsNaN(v) {
			readouts[i] = "–"
			continue
		}
		readouts[i] = format(v)
		y := chartHeight * (1 - v/top)
		if i == 0 || math.IsNaN(s.values[i-1]) {
			fmt.Fprintf(&path, "M%d %.1fh0", i, y) // h0 makes a lone value a dot
		} else {
			fmt.Fprintf(&path, "L%d %.1f", i, y)
		}
	}
	encoded, _ := json.Marshal(readouts)
	return line{Name: s.name, Color: s.color, Path: path.String(), Latest: readouts[len(readouts)-1], Readouts: string(encoded)}
}

// roundUp returns a top for the axis that is round, and whose half is too.
func roundUp(v float64) float64 {
	if v <= 0 {
		return 2
	}
	unit := math.Pow(10, math.Floor(math.Log10(v)))
	grain := 2 * unit
	if v < 2*unit && unit != 1 { // at 1, a count would get ticks between whole numbers
		grain /= 5
	}
	return grain * math.Ceil(v/grain)
}

// window is the time that a chart covers.
type window struct {
	end    time.Time
	length time.Duration
}

func (w window) step() time.Duration { return w.length / chartSteps }

// each gives a value for the moment of each step, the oldest first.
func (w window) each(value func(time.Time) float64) []float64 {
	values := make([]float64, chartSteps+1)
	for i := range values {
		values[i] = value(w.end.Add(-time.Duration(chartSteps-i) * w.step()))
	}
	return values
}
