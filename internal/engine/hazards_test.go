package engine

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
)

// relayRole makes a role with a relay's grants, and returns it with its settings.
func (r *rig) relayRole() (string, Config) {
	role := "relay_" + r.db.Config().ConnConfig.Database
	r.exec(strings.ReplaceAll(`CREATE ROLE me LOGIN; GRANT USAGE ON SCHEMA outbox TO me;
		GRANT SELECT ON ALL TABLES IN SCHEMA outbox TO me; GRANT SELECT ON outbox.messages_seq_seq TO me;
		GRANT UPDATE, DELETE ON outbox.messages TO me; GRANT INSERT, UPDATE ON outbox.lanes TO me;
		GRANT INSERT ON outbox.epoch TO me`, " me", " "+role))
	return role, Config{DatabaseURL: strings.Replace(r.url, "postgres@", role+"@", 1)}
}

// awaitHalt returns the SQL that the relay says to run.
func (r *rig) awaitHalt(relay running, cause string) (remedy string) {
	r.t.Helper()
	r.awaitUnready(relay, cause)
	_, remedy, found := strings.Cut(relay.Ready().Error(), "As the schema's owner: ")
	require.True(r.t, found)
	remedy, _, _ = strings.Cut(remedy, "\n")
	return remedy
}

// writeNumbers gives one key the bodies from to to.
func (r *rig) writeNumbers(topic string, from, to int) {
	r.exec(`INSERT INTO outbox.messages (topic, key, payload) SELECT $1, 'k', n FROM generate_series($2::int, $3::int) n`, topic, from, to)
}

func (r *rig) awaitNumbers(n int) {
	r.t.Helper()
	r.awaitRows(0, `status <> 'sent'`)
	var want []string
	for i := range n {
		want = append(want, strconv.Itoa(i+1))
	}
	assert.Equal(r.t, want, r.sink.bodies())
}

func TestRowLevelSecurityHaltsTheRelayUntilItsRemedy(t *testing.T) {
	for name, test := range map[string]struct{ table, policy string }{
		"messages":     {"messages", ""},
		"lanes":        {"lanes", ""},
		"pauses":       {"pauses", ""},
		"epoch":        {"epoch", ""},
		"select alone": {"messages", `FOR SELECT USING (true)`},
		"some rows":    {"messages", `USING (payload <> '2')`},
		"restrictive":  {"messages", `AS RESTRICTIVE USING (payload <> '2'); CREATE POLICY open ON outbox.messages USING (true)`},
	} {
		for _, when := range []string{"at the start", "later"} {
			t.Run(name+" "+when, func(t *testing.T) {
				r := newRig(t)
				_, config := r.relayRole()
				var relay running
				if when == "later" {
					relay = r.start(config)
					r.awaitFloorsAbove(relay, 0)
				}
				if test.policy != "" {
					r.exec(`CREATE POLICY tenant ON outbox.` + test.table + ` ` + test.policy)
				}
				r.exec(`ALTER TABLE outbox.` + test.table + ` ENABLE ROW LEVEL SECURITY`)
				r.writeNumbers("t", 1, 100)
				if when != "later" {
					relay = r.start(config)
				}
				remedy := r.awaitHalt(relay, "row-level security on outbox."+test.table)
				assert.Zero(t, r.sink.count())
				r.exec(remedy)
				r.awaitNumbers(100)
			})
		}
	}
}

func TestRowLevelSecurityThatHidesNothingIsNoHazard(t *testing.T) {
	for name, sql := range map[string]string{
		"bypassed": `ALTER ROLE $role BYPASSRLS`,
		"owned":    `ALTER TABLE outbox.messages OWNER TO $role`,
		"true":     `CREATE POLICY relay ON outbox.messages TO $role USING (true); CREATE POLICY tenant ON outbox.messages USING (key = 'a')`,
		"by command": `CREATE POLICY r ON outbox.messages FOR SELECT USING (true); CREATE POLICY w ON outbox.messages FOR UPDATE USING (true);
			CREATE POLICY others ON outbox.messages AS RESTRICTIVE TO pg_monitor USING (false)`,
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			role, config := r.relayRole()
			r.exec(`ALTER TABLE outbox.messages ENABLE ROW LEVEL SECURITY;` + strings.ReplaceAll(sql, "$role", role))
			r.writeNumbers("t", 1, 3)
			r.start(config)
			r.awaitNumbers(3)
		})
	}
}

const behind = "the sequence went back"

func TestASequenceBehindPendingRowsHaltsTheRelay(t *testing.T) {
	for name, start := range map[string]int{"far ahead": 1000, "among the new ones": 1} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.exec(`SELECT setval('outbox.messages_seq_seq', $1)`, start)
			r.writeNumbers("t", 1, 20)
			r.exec(`SELECT setval('outbox.messages_seq_seq', 1)`)
			r.writeNumbers("t", 21, 25)
			remedy := r.awaitHalt(r.start(Config{}), behind)
			r.writeNumbers("t", 26, 30)
			assert.Zero(t, r.sink.count())
			r.exec(remedy)
			r.writeNumbers("t", 31, 35)
			r.awaitNumbers(35)
		})
	}
}

func TestASequenceBehindADeadRowHaltsRelaysEvenOnceItHasCaughtUp(t *testing.T) {
	r := newRig(t)
	_, config := r.relayRole()
	r.exec(`SELECT setval('outbox.messages_seq_seq', 100)`)
	r.sink.failTopic("bad", sinks.Invalid)
	r.writeNumbers("bad", 1, 1)
	r.writeNumbers("t", 2, 3)
	relay := r.start(config)
	r.awaitRows(3, `status IN ('dead', 'held')`)

	r.exec(`SELECT setval('outbox.messages_seq_seq', 1)`)
	r.writeNumbers("t", 4, 6)
	r.awaitHalt(relay, behind)
	relay.stop()
	r.writeNumbers("t", 7, 200)
	r.exec(r.awaitHalt(r.start(config), behind))
	r.awaitRows(199, `status = 'held'`)
	assert.Zero(t, r.sink.count())

	r.sink.setDecide(nil)
	r.exec(`UPDATE outbox.messages SET status = 'pending' WHERE status = 'dead'`)
	r.awaitNumbers(200)
}

// A restore copies the rows first, and sets the sequence afterwards.
func TestRowsFromBeyondTheSequenceWaitUntilItIsSet(t *testing.T) {
	r := newRig(t)
	relay := r.start(Config{})
	r.awaitFloorsAbove(relay, 0)
	r.exec(`INSERT INTO outbox.messages (seq, topic, key, payload) OVERRIDING SYSTEM VALUE VALUES (1000, 't', 'k', '1')`)
	r.awaitHalt(relay, behind)
	r.exec(`SELECT setval('outbox.messages_seq_seq', 1000)`)
	r.writeNumbers("t", 2, 3)
	r.awaitNumbers(3)
}

func TestASequenceThatCanDescendHaltsTheRelay(t *testing.T) {
	for _, setting := range []string{"CYCLE", "INCREMENT BY -1"} {
		t.Run(setting, func(t *testing.T) {
			r := newRig(t)
			r.exec(`SELECT setval('outbox.messages_seq_seq', 100)`)
			relay := r.start(Config{})
			r.awaitFloorsAbove(relay, 0)
			r.exec(`ALTER TABLE outbox.messages ALTER seq SET ` + setting)
			r.writeNumbers("t", 1, 5)
			remedy := r.awaitHalt(relay, setting)
			assert.Zero(t, r.sink.count())
			r.exec(remedy)
			r.awaitNumbers(5)
		})
	}
}
