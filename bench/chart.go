package main

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

const (
	chartWidth = 720
	barLeft    = 150
	barWidth   = 480
	rowHeight  = 22
)

func isPeer(name string) bool {
	return name == nameWatermill || name == nameDebezium || name == nameSnappy || name == nameDualWrite
}

// isReference tells what the relay is compared with from the relay itself.
func isReference(name string) bool {
	return isPeer(name) || name == nameLimit || name == nameLimitOfOne || name == nameNoOutbox || name == lastRelease || name == lastRelease+"-"+nameThree
}

// chart draws a group of bars for each scenario that has a peer.
// A group has its own scale. A bar is the median, and the line on it the range.
func chart(results []result) string {
	var body strings.Builder
	y := 0
	for _, r := range results {
		var names []string
		var longest float64
		for _, c := range r.contenders {
			if values := r.values(r.headline, c.name); len(values) > 0 {
				names, longest = append(names, c.name), max(longest, slices.Max(values))
			}
		}
		if !slices.ContainsFunc(names, isPeer) {
			continue
		}
		better := "more"
		if r.headline != rate {
			better = "less"
		}
		y += rowHeight + 6
		fmt.Fprintf(&body, `<text x="12" y="%d"><tspan font-weight="bold">%s</tspan> · %s, %s is better</text>`+"\n",
			y, html.EscapeString(r.name), html.EscapeString(string(r.headline)), better)
		for _, name := range names {
			y += rowHeight
			values := r.values(r.headline, name)
			x := func(v float64) float64 { return barLeft + barWidth*v/longest }
			fill := "#2f6fde"
			if isReference(name) {
				fill = "#a9b1bd"
			}
			fmt.Fprintf(&body, `<text x="%d" y="%d" text-anchor="end">%s</text>`, barLeft-8, y, html.EscapeString(name))
			fmt.Fprintf(&body, `<rect x="%d" y="%d" width="%.1f" height="16" fill="%s"/>`, barLeft, y-12, x(values.median())-barLeft, fill)
			fmt.Fprintf(&body, `<path d="M%.1f %dH%.1f" stroke="#1c2128"/>`, x(slices.Min(values)), y-4, x(slices.Max(values)))
			fmt.Fprintf(&body, `<text x="%.1f" y="%d">%s</text>`+"\n", x(slices.Max(values))+6, y, number(values.median()))
		}
		y += 6
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img" font-family="sans-serif" font-size="13" fill="#1c2128">
<title>Outbox Relay beside its peers</title>
<rect width="100%%" height="100%%" fill="#fff"/>
%s</svg>
`, chartWidth, y+12, body.String())
}
