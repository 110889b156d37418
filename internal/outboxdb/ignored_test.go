package outboxdb

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/rules"
)

func TestAJobFailsWhileATriggerUndoesItsWrite(t *testing.T) {
	for name, answer := range map[string]string{"skipped": "NULL", "put back": "CASE TG_OP WHEN 'UPDATE' THEN OLD END"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, db := t.Context(), renamedOutbox(t)
			q := &Queue{DB: db, destination: "default"}
			exec := func(sql string) { run(t, db, db.bind(sql)) }
			exec(`TRUNCATE outbox.messages;
				INSERT INTO outbox.messages (topic, key, status) SELECT 't', 'k', unnest('{scheduled,held,sent}'::text[]);
				CREATE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RETURN ` + answer + `; END$$;
				CREATE TRIGGER guard BEFORE UPDATE OR DELETE ON outbox.messages FOR EACH ROW EXECUTE FUNCTION guard()`)
			keys, _, err := q.HeldKeys(ctx, BeforeAllKeys, 1)
			require.NoError(t, err)
			free := func() error { return q.Reopen(ctx, keys[0].Lane, []rules.Release{{Key: keys[0], Rows: 8}}) }

			const ignored = "ignored the change to 1 of 1 rows"
			n, err := q.Promote(ctx, 10)
			assert.ErrorContains(t, err, ignored)
			assert.Zero(t, n)
			assert.ErrorContains(t, free(), ignored)
			_, err = q.Purge(ctx, &PurgeCursor{}, 0, 10)
			assert.ErrorContains(t, err, ignored)

			exec(`DROP FUNCTION guard CASCADE`)
			assert.Equal(t, 1, must(q.Promote(ctx, 10))(t))
			assert.NoError(t, free())
			assert.Equal(t, 1, must(q.Purge(ctx, &PurgeCursor{}, 0, 10))(t))
		})
	}
}
