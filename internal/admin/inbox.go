package admin

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/inboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// ConsumerStatus is the state of one consumer's part of the inbox.
type ConsumerStatus struct {
	inboxdb.Backlog
	// Problems have the kinds parked, retrying and stalled.
	Problems []Problem `json:"problems"`
}

// InboxStatus measures each consumer that has messages in the inbox.
func InboxStatus(ctx context.Context, store inboxdb.Store) ([]ConsumerStatus, error) {
	backlogs, err := store.Backlogs(ctx)
	all := make([]ConsumerStatus, len(backlogs))
	for i, b := range backlogs {
		all[i] = ConsumerStatus{b, consumerProblems(b)}
	}
	return all, err
}

func consumerProblems(b inboxdb.Backlog) []Problem {
	problems := []Problem{}
	list := "`relay inbox list --consumer " + term.Word(b.Consumer)
	firstLine := func(text string) string {
		line, _, _ := strings.Cut(text, "\n")
		return line
	}
	if b.Parked > 0 {
		problems = append(problems, Problem{"parked",
			fmt.Sprintf("%s parked; the oldest as %s", term.Plural(b.Parked, "message"), firstLine(b.ParkedError)),
			"see them with " + list + " --state parked`, mend the cause, then `relay inbox retry` or `relay inbox discard`"})
	}
	if b.Retrying > 0 {
		problems = append(problems, Problem{"retrying",
			fmt.Sprintf("%s being retried; the oldest as %s", term.Plural(b.Retrying, "message"), firstLine(b.RetryingError)),
			"they go on by themselves once the cause is mended; see them with " + list + " --state retrying`"})
	}
	if waited := time.Duration(b.OldestWaitingSeconds * float64(time.Second)); waited >= TooLong {
		problems = append(problems, Problem{"stalled",
			fmt.Sprintf("%s waiting, the oldest for %s", term.Plural(b.Waiting, "message"), term.Duration(waited)),
			"start a worker under exactly this name, or more of them; a receiver stops reading at RELAY_MAX_WAITING"})
	}
	return problems
}
