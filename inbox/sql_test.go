package inbox

import (
	"context"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestClaimRefusesBadArgumentsByName(t *testing.T) {
	r := newRig(t)
	r.exec(`DROP SCHEMA outbox CASCADE`) // the inbox stands alone
	assert.Equal(t, []string{"true", "false"}, r.column(`SELECT inbox.claim('c', 'm')::text FROM generate_series(1, 2)`))
	for call, want := range map[string]string{
		`'c', NULL`:              "has no id",
		`'c', ' '`:               "has no id",
		`'c', repeat('x', 1025)`: "over the limit of 1024",
		`NULL, 'm'`:              "consumer must have",
		`'c', 'm', 'abcd'`:       "64 hex digits",
	} {
		_, err := r.db.Exec(r.ctx, `SELECT inbox.claim(`+call+`)`)
		assert.ErrorContains(t, err, want, call)
	}
}

func TestTheDocumentedGrantsAreEnough(t *testing.T) {
	r := newRig(t)
	doc, err := os.ReadFile("../docs/inbox.md")
	require.NoError(t, err)
	grants := regexp.MustCompile(`(?m)^GRANT .*;$`).FindAllString(string(doc), -1)
	require.NotEmpty(t, grants)
	r.exec(`DO 'BEGIN CREATE ROLE consumer LOGIN; EXCEPTION WHEN duplicate_object THEN END'; ` + strings.Join(grants, "\n"))
	r.exec(`INSERT INTO inbox.claims (consumer, message_id, claimed_at) VALUES ('billing', 'old', '2000-01-01Z')`)

	in, err := New(r.pool(r.url+"&user=consumer"), r.config(Config{}), func(context.Context, pgx.Tx, Message) error { return nil })
	require.NoError(t, err)
	r.run(in)
	r.process(in, Message{ID: "1", Redelivered: true}, message("", "k", ""), message("2", "k", ""))
	r.retryParked()
	r.await(nothingParked + ` AND (SELECT count(*) = 3 AND min(claimed_at) > '2001-01-01Z' FROM inbox.claims)`)
	assert.Zero(t, in.retry.WarnedAt.Load(), "some statement failed")
}

func TestWhatIsAcknowledgedCommitsSynchronously(t *testing.T) {
	r := newRig(t)
	for _, call := range []string{`inbox.claim('c', 'm')`, `inbox.park('c', 'no_id')`} {
		for before, want := range map[string]string{"off": "on", "remote_apply": "remote_apply"} {
			var got string
			require.NoError(t, pgx.BeginFunc(r.ctx, r.db, func(tx pgx.Tx) error {
				_, err := tx.Exec(r.ctx, `SET LOCAL synchronous_commit = `+before+`; SELECT `+call)
				require.NoError(t, err)
				return tx.QueryRow(r.ctx, `SHOW synchronous_commit`).Scan(&got)
			}))
			assert.Equal(t, want, got, call)
		}
	}
}
