package term

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
)

// Table lines up columns. It makes every cell safe, as Line does.
type Table struct{ w *tabwriter.Writer }

// NewTable starts a table, with a row of headings if there are any.
func NewTable(w io.Writer, headings ...any) *Table {
	t := &Table{w: tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)}
	if len(headings) > 0 {
		t.Row(headings...)
	}
	return t
}

// Row adds a row. An empty cell shows as a dash.
func (t *Table) Row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		if texts[i] = Line(fmt.Sprint(cell)); texts[i] == "" {
			texts[i] = "-"
		}
	}
	_, _ = fmt.Fprintln(t.w, strings.Join(texts, "\t"))
}

// Flush writes the table.
func (t *Table) Flush() error { return t.w.Flush() }
