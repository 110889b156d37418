package admin

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// ConsumerEvents says what the inbox in a consumer's database knows of a
// message: who processed it, who parked it, or that there is no record.
func ConsumerEvents(ctx context.Context, inbox *pgxpool.Pool, id string) ([]Event, error) {
	records, err := inboxdb.New(inbox, inboxdb.DefaultSchema).History(ctx, id)
	if err != nil {
		return nil, outboxdb.Advise(err)
	}
	var events []Event
	nothing := "no consumer in that database has processed or parked it"
	for _, r := range records {
		text := "by " + r.Consumer
		switch r.Step {
		case "expired":
			nothing += " since " + term.Time(r.At.UTC()) + "; older claims are gone"
			continue
		case "parked":
			if text += " (" + r.Reason + ")"; r.Error != "" {
				text += ": " + r.Error
			}
		}
		events = append(events, Event{Step: r.Step, Evidence: true, At: r.At.UTC(), Text: text})
	}
	if len(events) == 0 {
		return []Event{{Step: "consumed", Text: nothing}}, nil
	}
	return events, nil
}
