package main

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// metric is also the heading of its column.
type metric string

const (
	rate            metric = "Messages/s"
	liveRate        metric = "Live messages/s"
	commitRate      metric = "Commits/s"
	p50             metric = "p50 ms"
	p99             metric = "p99 ms"
	usualP99        metric = "Usual p99 ms"
	slowdown        metric = "p99 ÷ usual"
	keySlowdown     metric = "The same, for 95% of keys"
	cpu             metric = "CPU µs/message"
	memory          metric = "Peak MB"
	postgresCPU     metric = "Postgres µs/message"
	wal             metric = "WAL B/message"
	purged          metric = "Overdue rows removed, %"
	openSeconds     metric = "Open for, s"
	idleCPU         metric = "CPU, % of a core"
	idlePostgresCPU metric = "Postgres, % of a core"
	transactionIDs  metric = "Transaction ids"
	walRecords      metric = "WAL records"
	wholeCPU        metric = "Postgres µs, with deletes and vacuum"
	corePoints      metric = "Postgres, points of a core"
	addedPoints     metric = "Points added"
	preparedCount   metric = "Instructions, prepared"
	unpreparedCount metric = "Instructions, unprepared"
	preparedCPU     metric = "CPU µs, prepared"
	unpreparedCPU   metric = "CPU µs, unprepared"
	walGrowth       metric = "WAL ÷ the insert's"
	tableGrowth     metric = "Table ÷ its size before"
	recoverySeconds metric = "Recovery, s"
	wholeRate       metric = "Messages/s, with start-up"
	mostConnections metric = "Most connections"
	servedSeconds   metric = "All served, s"
	silentCPU       metric = "Both, % of a core"
	busyCPU         metric = "Both, beside commits"
	attendedCPU     metric = "And with a client in each database"
	settlingCPU     metric = "Both, while settling"
	aloneCPU        metric = "Postgres with no relay, %"
	relayPSS        metric = "Relay PSS, MB"
	postgresPSS     metric = "Postgres PSS, MB"
	alonePSS        metric = "The same with no relay"
	warmSeconds     metric = "Prompt after, s"
	slowest         metric = "Slowest ms"
	sampleCount     metric = "Samples"
)

var columnOrder = []metric{
	unpreparedCount, preparedCPU, unpreparedCPU, addedPoints, walGrowth, tableGrowth,
	rate, liveRate, commitRate, p50, p99, usualP99, keySlowdown, cpu, memory, postgresCPU, wholeCPU, wal,
	purged, openSeconds, busyCPU, attendedCPU, settlingCPU, idleCPU, idlePostgresCPU, aloneCPU, transactionIDs, walRecords,
	slowest, sampleCount, warmSeconds, mostConnections, servedSeconds, relayPSS, postgresPSS, alonePSS,
}

// sample is what one trial measured.
type sample map[metric]float64

// result is a scenario's samples. A trial that failed has none.
type result struct {
	scenario
	rounds   []map[string]sample // by contender
	failures []string
}

// series has a value for each round that gave one.
type series []float64

func (s series) median() float64 {
	sorted := slices.Sorted(slices.Values(s))
	return (sorted[(len(s)-1)/2] + sorted[len(s)/2]) / 2
}

// String gives the median, and the range if there is one.
func (s series) String() string {
	switch len(s) {
	case 0:
		return ""
	case 1:
		return number(s[0])
	}
	return fmt.Sprintf("%s (%s–%s)", number(s.median()), number(slices.Min(s)), number(slices.Max(s)))
}

func number(v float64) string {
	switch {
	case math.IsInf(v, 0) || math.IsNaN(v):
		return fmt.Sprint(v)
	case v >= 100 || v == math.Trunc(v):
		return comma(int(math.Round(v)))
	case v >= 10:
		return strconv.FormatFloat(v, 'f', 1, 64)
	case v >= 0.1:
		return strconv.FormatFloat(v, 'f', 2, 64)
	}
	return strconv.FormatFloat(v, 'f', 3, 64)
}

func (r result) values(m metric, name string) (s series) {
	for _, round := range r.rounds {
		if v, ok := round[name][m]; ok {
			s = append(s, v)
		}
	}
	return s
}

// ratios divides within each round, so that a slow spell of the machine counts
// for both. Of several references, it takes the one with the largest median.
func (r result) ratios(m metric, name string, references ...string) (s series) {
	var reference string
	best := math.Inf(-1)
	for _, candidate := range references {
		values := r.values(m, candidate)
		if len(values) == 0 {
			return nil
		}
		if values.median() > best {
			reference, best = candidate, values.median()
		}
	}
	for _, round := range r.rounds {
		above, ok := round[name][m]
		if below, both := round[reference][m]; ok && both {
			s = append(s, above/below)
		}
	}
	return s
}

func (r result) markdown() string {
	reference := r.contenders[0].name
	header := []string{"", string(r.headline)}
	if len(r.contenders) > 1 {
		header = append(header, "÷ "+reference)
	}
	var columns []metric
	for _, m := range columnOrder {
		if m != r.headline && slices.ContainsFunc(r.contenders, func(c contender) bool { return len(r.values(m, c.name)) > 0 }) {
			columns, header = append(columns, m), append(header, string(m))
		}
	}
	rows := [][]string{header}
	for _, c := range r.contenders {
		row := []string{c.name, r.values(r.headline, c.name).String()}
		if c.name != reference {
			row = append(row, r.ratios(r.headline, c.name, reference).String())
		} else if len(r.contenders) > 1 {
			row = append(row, "")
		}
		for _, m := range columns {
			cell := ""
			if values := r.values(m, c.name); len(values) > 0 {
				cell = number(values.median())
			}
			row = append(row, cell)
		}
		rows = append(rows, row)
	}
	text := fmt.Sprintf("## %s\n\n%s.\n\n%s\n", r.name, r.about, table(rows))
	for _, failure := range r.failures {
		text += "**Failed:** " + failure + "\n\n"
	}
	return text
}

// table pads the cells, so that it reads well in a terminal too.
func table(rows [][]string) string {
	widths := make([]int, len(rows[0]))
	rule := make([]string, len(widths))
	for i := range widths {
		for _, row := range rows {
			widths[i] = max(widths[i], len([]rune(row[i])), 3)
		}
		rule[i] = strings.Repeat("-", widths[i])
	}
	var text strings.Builder
	for _, row := range slices.Insert(slices.Clone(rows), 1, rule) {
		for i, cell := range row {
			fmt.Fprintf(&text, "| %-*s ", widths[i], cell)
		}
		text.WriteString("|\n")
	}
	return text.String()
}
