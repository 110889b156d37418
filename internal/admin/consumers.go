package admin

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/term"
)

// ConsumerEvents says what the inbox in a consumer's database knows of a
// message: who processed it, who parked it, or that there is no record.
func ConsumerEvents(ctx context.Context, inbox *pgxpool.Pool, id string) ([]Event, error) {
	id, err := ParseID(id)
	if err != nil {
		return nil, err
	}
	var (
		events                  []Event
		at                      time.Time
		consumer, reason, cause string
	)
	add := func(step, text string) {
		events = append(events, Event{Step: step, Evidence: true, At: at, Text: text})
	}
	var expiredThrough time.Time
	err = New(inbox).transact(ctx, reading, func(b *pgx.Batch) {
		eachRow(b.Queue(`SELECT claimed_at, consumer FROM inbox.claims WHERE message_id = $1 ORDER BY consumer LIMIT $2`, id, maxPage),
			[]any{instant{&at}, &consumer}, func() { add("processed", "by "+consumer) })
		eachRow(b.Queue(`SELECT parked_at, consumer, reason, coalesce(error, '') FROM inbox.parked WHERE message_id = $1 ORDER BY consumer LIMIT $2`, id, maxPage),
			[]any{instant{&at}, &consumer, &reason, &cause}, func() {
				if cause != "" {
					cause = ": " + cause
				}
				add("parked", fmt.Sprintf("by %s (%s)%s", consumer, reason, cause))
			})
		oneRow(b.Queue(`SELECT expired_through FROM inbox.settings`), instant{&expiredThrough})
	})
	if err != nil {
		return nil, err
	}
	if len(events) == 0 {
		text := "no consumer in that database has processed or parked it"
		if expiredThrough.After(earliest) {
			text += " since " + term.Time(expiredThrough) + "; older claims are gone"
		}
		events = append(events, Event{Step: "consumed", Text: text})
	}
	slices.SortStableFunc(events, func(x, y Event) int { return x.At.Compare(y.At) })
	return events, nil
}

// AddConsumers ends the timeline with what ConsumerEvents found.
func (t *Trace) AddConsumers(events []Event) {
	t.Timeline = append(slices.DeleteFunc(t.Timeline, func(e Event) bool { return e.Step == "consumed" }), events...)
}
