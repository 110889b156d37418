package adopt

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
)

// Selection holds the connector's settings that choose which rows and columns Debezium reads.
type Selection struct {
	Publication              string // empty if unknown, so that every one counts
	schemas, tables, columns filter
}

func (t table) publishedBy(name string) bool { return t.Publication == "" || t.Publication == name }

// checkRows refuses a table of which Debezium sends other rows than a trigger would copy.
func (t table) checkRows() error {
	feature := "the table " + t.String()
	problems := []error{t.schemas.check("schema", t.Schema, feature), t.tables.check("table", t.Schema+"."+t.Name, feature)}
	for _, child := range t.Heirs {
		problems = append(problems, unmatched("the table "+child+", which inherits from "+t.String(),
			"a trigger on the parent misses its inserts; adopt each child, or use declarative partitions"))
	}
	if t.Unlogged {
		problems = append(problems, unmatched("the unlogged table "+t.String(), "Debezium sends none of its rows"))
	}
	for _, p := range t.Publications {
		if t.publishedBy(p.Name) && p.Filtered {
			problems = append(problems, unmatched("the row filter of the publication "+p.Name, "the trigger copies every insert"+otherPublication))
		}
		if t.publishedBy(p.Name) && !p.Inserts {
			problems = append(problems, unmatched("the publication "+p.Name, "it leaves out inserts"+otherPublication))
		}
	}
	return errors.Join(problems...)
}

const otherPublication = "; if Debezium reads another, give that as publication.name in --connector"

// checkColumn refuses a column that Debezium does not see.
func (t table) checkColumn(name string) error {
	feature := fmt.Sprintf("the column %q", name)
	for _, p := range t.Publications {
		if t.publishedBy(p.Name) && p.Columns != nil && !slices.Contains(p.Columns, name) {
			return unmatched(feature, "the publication "+p.Name+" leaves it out"+otherPublication)
		}
	}
	return t.columns.check("column", t.Schema+"."+t.Name+"."+name, feature)
}

// filter is a pair of lists of regular expressions, such as table.include.list and table.exclude.list.
type filter struct{ include, exclude string }

// check refuses a feature whose name the lists of that kind leave out.
func (f filter) check(kind, name, feature string) error {
	for _, list := range []struct {
		option, patterns string
		wanted           bool
	}{{kind + ".include.list", f.include, true}, {kind + ".exclude.list", f.exclude, false}} {
		listed := false
		for _, pattern := range splitList(list.patterns) {
			matches, err := regexp.MatchString(`(?i)^(?:`+pattern+`)$`, name)
			if err != nil {
				return unmatched(list.option, fmt.Sprintf("the pattern %q cannot be read", pattern))
			}
			listed = listed || matches
		}
		if list.patterns != "" && listed != list.wanted {
			return unmatched(feature, list.option+" leaves it out")
		}
	}
	return nil
}
