package inbox

import (
	"context"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// restricted makes an inbox whose role has only the documented grants.
func (r *rig) restricted() *Inbox {
	doc, err := os.ReadFile("../docs/inbox.md")
	require.NoError(r.t, err)
	grants := strings.Join(regexp.MustCompile(`(?m)^GRANT .*;$`).FindAllString(string(doc), -1), "\n")
	r.exec(`DO 'BEGIN CREATE ROLE restricted LOGIN; EXCEPTION WHEN duplicate_object OR unique_violation THEN END';
		GRANT ALL ON effects, effects_n_seq TO restricted;` + strings.ReplaceAll(grants, "TO consumer", "TO restricted"))
	in, err := New(r.pool(r.url+"&user=restricted"), r.config(Config{}), apply)
	require.NoError(r.t, err)
	return in
}

// refuses checks that in leaves m unacknowledged and logs why, and settles it after the remedy.
func (r *rig) refuses(in *Inbox, m Message, cause, remedy string) {
	done := make(chan error, 1)
	go func() { done <- in.Process(r.ctx, m) }()
	require.Eventually(r.t, func() bool { return len(done) > 0 || r.log.String() != "" }, patience, 10*time.Millisecond)
	require.Empty(r.t, done, "it was acknowledged")
	require.Regexp(r.t, cause, r.log.String())
	r.exec(remedy)
	require.NoError(r.t, <-done)
}

const parkFirst = `SELECT inbox.park('billing', 'failed', message_id => '1', key => 'k', body => 'first')`

func TestRowLevelSecurityStopsTheConsumerUntilAPolicyShowsEveryRow(t *testing.T) {
	for _, table := range []string{"claims", "parked", "settings", "starts"} {
		for name, policy := range map[string]string{
			"no policy":   ``,
			"some rows":   `CREATE POLICY few ON $t USING (random() > 1) WITH CHECK (true)`,
			"restrictive": `CREATE POLICY every ON $t USING (true); CREATE POLICY few ON $t AS RESTRICTIVE FOR SELECT USING (false)`,
			"no update":   `CREATE POLICY every ON $t FOR SELECT USING (true); CREATE POLICY few ON $t FOR INSERT WITH CHECK (true)`,
			"other role":  `CREATE POLICY few ON $t TO pg_monitor USING (true)`,
		} {
			if table != "parked" && name != "no policy" {
				continue
			}
			t.Run(table+", "+name, func(t *testing.T) {
				r := newRig(t)
				on := strings.NewReplacer("$t", "inbox."+table).Replace
				in := r.restricted()
				r.exec(on(parkFirst + `; ALTER TABLE $t ENABLE ROW LEVEL SECURITY;` + policy))
				second := with(message("2", "k", "second"), "outbox-created-at", ago(0))
				second.Redelivered = true
				r.refuses(in, second, on(`row-level security.*$t.*DISABLE ROW LEVEL SECURITY`),
					on(`DROP POLICY IF EXISTS few ON $t; CREATE POLICY whole ON $t TO restricted USING (true)`))
				r.run(in)
				r.retryParked()
				r.await(nothingParked)
				assert.Equal(t, []string{"first", "second"}, r.effects())
			})
		}
	}
}

// skip has a trigger swallow a kind of write, such as "INSERT ON inbox.claims".
func skip(write string) string {
	return `CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
		CREATE TRIGGER skip BEFORE ` + write + ` FOR EACH ROW EXECUTE FUNCTION skip()`
}

const stopSkipping = `DROP FUNCTION skip CASCADE`

func TestAMessageWhoseWriteIsSkippedIsNotAcknowledged(t *testing.T) {
	for _, table := range []string{"inbox.claims", "inbox.parked", "inbox.starts"} {
		t.Run(table, func(t *testing.T) {
			r := newRig(t)
			r.exec(parkFirst + ";" + skip("INSERT ON "+table))
			r.refuses(r.inbox(Config{}, apply), Message{ID: "2", Key: "k", Redelivered: true}, table+".*trigger", stopSkipping)
			assert.Equal(t, []string{"failed", "waiting"}, r.reasons())
		})
	}
}

func TestUpkeepNamesAWriteThatIsSkipped(t *testing.T) {
	for _, write := range []string{"UPDATE ON inbox.parked", "DELETE ON inbox.parked", "DELETE ON inbox.claims", "UPDATE ON inbox.settings"} {
		t.Run(write, func(t *testing.T) {
			r := newRig(t)
			r.exec(parkFirst + `; INSERT INTO inbox.claims VALUES ('billing', 'old', '2000-01-01Z')`)
			r.retryParked()
			r.exec(skip(write))
			r.run(r.inbox(Config{}, apply))
			cause := regexp.MustCompile(strings.Fields(write)[2] + ".*trigger")
			require.Eventually(t, func() bool { return cause.MatchString(r.log.String()) }, patience, 10*time.Millisecond)
			r.exec(stopSkipping)
			r.await(nothingParked + ` AND (SELECT expired_through = '2000-01-01Z' FROM inbox.settings)`)
			assert.Equal(t, []string{"first"}, r.effects())
		})
	}
}

// A move by logical replication leaves the sequence at its start.
func TestASequenceThatFellBehindLosesAndReordersNothing(t *testing.T) {
	for name, next := range map[string]string{"at a taken id": "1000", "at a free id": "1"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.exec(`ALTER TABLE inbox.parked ALTER id RESTART 1000;` + parkFirst + `; ALTER TABLE inbox.parked ALTER id RESTART ` + next)
			_, err := r.db.Exec(r.ctx, `SELECT inbox.park('billing', 'waiting', message_id => '2', key => 'k', body => 'second')`)
			require.ErrorContains(t, err, "setval")
			r.exec(regexp.MustCompile(`SELECT setval.*?;`).FindString(err.Error()))

			in := r.inbox(Config{}, apply)
			r.process(in, message("2", "k", "second"))
			r.run(in)
			r.retryParked()
			r.await(nothingParked)
			assert.Equal(t, []string{"first", "second"}, r.effects())
		})
	}
}

func TestEveryGuardOutlastsATestCleaner(t *testing.T) {
	r := newRig(t)
	in := r.restricted()
	r.exec(`TRUNCATE inbox.schema_migrations, inbox.settings, inbox.claims, inbox.parked, inbox.starts RESTART IDENTITY`)
	old := with(message("old", "", "old"), "outbox-created-at", ago(15*24*time.Hour))
	r.process(in, message("1", "", "x"), message("1", "", "x"), old)
	require.Equal(t, []string{"too_old"}, r.reasons())

	r.exec(`DELETE FROM inbox.parked; UPDATE inbox.claims SET claimed_at = now() - interval '14 days 1 hour'`)
	r.run(in)
	r.await(`NOT EXISTS (SELECT FROM inbox.claims)`)
	r.exec(`UPDATE inbox.settings SET retention = '1 year'`)
	r.process(in, old)
	assert.Equal(t, []string{"too_old"}, r.reasons())
	assert.Equal(t, []string{"x"}, r.effects())
}

func TestAnEmptyKeyAndNullHeadersAreNone(t *testing.T) {
	r := newRig(t)
	r.exec(`SELECT inbox.park('billing', reason, message_id => reason, key => '', headers => 'null') FROM unnest('{failed,waiting}'::text[]) reason`)
	require.Equal(t, []string{"false"}, r.column(`SELECT inbox.is_blocked('billing', '')::text`))
	assert.Empty(t, r.column(`SELECT headers::text FROM inbox.parked WHERE headers IS NOT NULL`))
	r.run(r.inbox(Config{}, func(context.Context, pgx.Tx, Message) error { return nil }))
	r.await(`ARRAY(SELECT reason FROM inbox.parked) = '{failed}'`)
}
