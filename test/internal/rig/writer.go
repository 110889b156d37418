package rig

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/test/internal/audit"
)

// Row is what a writer inserts. Zero values are NULL, or the rig's topic.
type Row struct {
	Topic, Exchange, Key, Type, ContentType string
	Text                                    *string
	Binary                                  []byte
	Headers                                 map[string]any
	DeliverAt                               time.Time
}

// Body returns whichever payload the row has.
func (w Row) Body() []byte {
	if w.Text != nil {
		return []byte(*w.Text)
	}
	return w.Binary
}

// Spread returns n small rows that take turns among some keys.
func Spread(n int, keyPrefix string, keys int) []Row {
	rows := make([]Row, n)
	for i := range rows {
		rows[i] = Row{Key: fmt.Sprint(keyPrefix, i%keys), Text: new(fmt.Sprintf(`{"n":%d}`, i))}
	}
	return rows
}

// Following returns n small rows of one key.
func Following(n int, key string) []Row {
	rows := Spread(n, "", 1)
	for i := range rows {
		rows[i].Key = key
	}
	return rows
}

// Writer is a transaction that logs what it does.
type Writer struct {
	pgx.Tx
	Log   *audit.Tx
	Topic string
}

// TryBegin is Begin for other goroutines than the test's.
func (r *Rig) TryBegin(ctx context.Context) (*Writer, error) {
	tx, err := r.DB.Begin(ctx)
	return &Writer{Tx: tx, Log: r.Log.Begin(), Topic: r.Topic}, err
}

// Begin opens a transaction, which is rolled back if the test leaves it open.
func (r *Rig) Begin() *Writer {
	r.T.Helper()
	w, err := r.TryBegin(r.T.Context())
	require.NoError(r.T, err)
	r.T.Cleanup(func() { _ = w.Rollback(context.Background()) })
	return w
}

// Insert logs the rows, inserts them and returns their ids.
func (w *Writer) Insert(ctx context.Context, rows ...Row) (ids []string, err error) {
	values := make([][]any, len(rows))
	for i, row := range rows {
		id := uuid.New()
		ids = append(ids, id.String())
		w.Log.Add(id.String(), row.Key, row.Body())
		values[i] = []any{
			[16]byte(id), cmp.Or(row.Topic, w.Topic), zeronull.Text(row.Exchange), zeronull.Text(row.Key), zeronull.Text(row.Type),
			zeronull.Text(row.ContentType), row.Text, row.Binary, row.Headers, zeronull.Timestamptz(row.DeliverAt),
		}
	}
	_, err = w.CopyFrom(ctx, pgx.Identifier{"outbox", "messages"},
		[]string{"id", "topic", "exchange", "key", "type", "content_type", "payload", "payload_binary", "headers", "deliver_at"},
		pgx.CopyFromRows(values))
	return ids, err
}

// End commits or rolls back.
func (w *Writer) End(ctx context.Context, fate audit.Fate) error {
	end := w.Commit
	if fate == audit.RolledBack {
		end = w.Rollback
	}
	if err := end(ctx); err != nil {
		return err
	}
	w.Log.End(fate)
	return nil
}

// Insert adds rows to an open transaction and returns their ids.
func (r *Rig) Insert(w *Writer, rows ...Row) []string {
	r.T.Helper()
	ids, err := w.Insert(r.T.Context(), rows...)
	require.NoError(r.T, err)
	return ids
}

// Commit writes rows in one transaction and returns their ids.
func (r *Rig) Commit(rows ...Row) []string {
	r.T.Helper()
	w := r.Begin()
	ids := r.Insert(w, rows...)
	require.NoError(r.T, w.End(r.T.Context(), audit.Committed))
	return ids
}
