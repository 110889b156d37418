package inboxdb

import (
	"context"
)

// FirstKnown returns the first of the texts that is some message's own id or its key, or "".
func (s Store) FirstKnown(ctx context.Context, texts []string) (string, error) {
	keys := make([][]byte, len(texts))
	for i, text := range texts {
		keys[i] = []byte(text)
	}
	found, err := collect[struct{ Place int }](ctx, s, `
		SELECT coalesce(min(least(array_position($1::text[], message_id), array_position($2::bytea[], key))), 0)
		FROM inbox.parked WHERE message_id = ANY ($1) OR key = ANY ($2)`, texts, keys)
	if err != nil || found[0].Place == 0 {
		return "", err
	}
	return texts[found[0].Place-1], nil
}

// Share counts one consumer's messages.
type Share struct {
	Consumer string `json:"consumer"`
	Messages int64  `json:"messages"`
}

// OtherConsumers counts what a filter would match for the consumers that it does not name.
func (s Store) OtherConsumers(ctx context.Context, f Filter) ([]Share, error) {
	own := f.Consumer
	f.Consumer = ""
	return collect[Share](ctx, s, `SELECT consumer, count(*) FROM inbox.parked p WHERE `+matches+` AND consumer <> $6 GROUP BY 1 ORDER BY 1`, f.args(own)...)
}
