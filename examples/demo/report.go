package main

import (
	"errors"
	"fmt"
	"strings"
)

type payment struct {
	Order int64 `json:"order"`
	Cents int   `json:"cents"`
}

// difference is how the payments made depart from those due.
type difference struct{ made, double, missed, undue int }

func reconcile(due, made []payment) difference {
	d := difference{made: len(made), missed: len(due)}
	copies := map[payment]int{}
	for _, p := range due {
		copies[p] = 0
	}
	for _, p := range made {
		earlier, isDue := copies[p]
		switch {
		case !isDue:
			d.undue++
			continue
		case earlier > 0:
			d.double++
		default:
			d.missed--
		}
		copies[p]++
	}
	return d
}

// bill is what one consumer did, at the card processor and in its own table.
type bill struct {
	due, kills    int
	charges, rows difference
}

type report struct {
	messages     tally
	naive, inbox bill
}

func (r report) failure() error {
	exact := difference{made: r.inbox.due}
	switch {
	case !r.messages.passed():
		return errors.New("the broker's messages do not match what was committed")
	case r.inbox.due == 0 || r.inbox.charges != exact || r.inbox.rows != exact:
		return errors.New("with the inbox, the charges or the payment rows do not match the paid orders")
	case r.messages.duplicated == 0 || r.inbox.kills == 0 || r.naive.charges.double == 0:
		return errors.New("the kills did no harm, so this run shows nothing")
	}
	return nil
}

func (r report) String() string {
	var out strings.Builder
	fmt.Fprintf(&out, "Messages\n%s\n%-24s %6s %6s\n", r.messages, "Payments", naiveName, inboxName)
	row := func(name string, of func(bill) int) {
		fmt.Fprintf(&out, "  %-22s %6d %6d\n", name, of(r.naive), of(r.inbox))
	}
	row("times killed", func(b bill) int { return b.kills })
	row("paid orders", func(b bill) int { return b.due })
	row("charges", func(b bill) int { return b.charges.made })
	row("double charges", func(b bill) int { return b.charges.double })
	row("missed charges", func(b bill) int { return b.charges.missed })
	row("charges not due", func(b bill) int { return b.charges.undue })
	row("double payment rows", func(b bill) int { return b.rows.double })
	row("missed payment rows", func(b bill) int { return b.rows.missed })
	return out.String()
}
