package inboxdb

import (
	"context"
	_ "embed"
	"encoding/json"

	"github.com/outboxrelay/outbox-relay/internal/pgerr"
)

// Backlog is what the inbox holds for one consumer. Ages count from when a message was stored.
type Backlog struct {
	Consumer string `json:"consumer"`
	Waiting  int64  `json:"waiting"`  // for a worker, or with one
	Retrying int64  `json:"retrying"` // failed, and will run again
	Held     int64  `json:"held"`     // behind a retrying or parked message of their key
	Parked   int64  `json:"parked"`   // for an operator

	OldestWaitingSeconds  float64 `json:"oldest_waiting_seconds"`
	OldestRetryingSeconds float64 `json:"oldest_retrying_seconds"`
	OldestParkedSeconds   float64 `json:"oldest_parked_seconds"`
	// The reason and the start of the error of the oldest in each state.
	RetryingError string `json:"retrying_error,omitempty"`
	ParkedError   string `json:"parked_error,omitempty"`
}

//go:embed sql/backlog.sql
var backlogSQL string

// Backlog measures this consumer's messages, and reads all of them to do so.
func (c Consumer) Backlog(ctx context.Context) (Backlog, error) {
	found, err := backlogs(ctx, c.db, c.schema, c.name)
	if len(found) == 0 {
		return Backlog{Consumer: c.name}, err
	}
	return found[0], err
}

// Backlogs measures each consumer that has messages, and reads all of them to do so.
func (s Store) Backlogs(ctx context.Context) ([]Backlog, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	return backlogs(ctx, pgxDriver{Pool: s.pool}, s.schema, "")
}

// The answer is one JSON value, since a driver offers only QueryRow.
func backlogs(ctx context.Context, db driver, schema, consumer string) (found []Backlog, err error) {
	var encoded []byte
	if err := db.QueryRow(ctx, inSchema(schema, backlogSQL), consumer).Scan(&encoded, new(bool)); err != nil {
		return nil, pgerr.Explain(err)
	}
	err = json.Unmarshal(encoded, &found)
	return found, err
}
