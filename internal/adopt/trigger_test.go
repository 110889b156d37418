package adopt

import (
	"context"
	"os/exec"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/schematest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	usualColumns = "(id uuid PRIMARY KEY, aggregatetype varchar(255), aggregateid varchar(255), type varchar(255), payload jsonb)"
	someID       = "4d47e190-0402-4048-bc2c-89dd54343cdc"
)

type database struct {
	*testing.T
	conn   *pgx.Conn
	outbox *outboxdb.DB
}

func open(t *testing.T, url string) database {
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	pool, err := outboxdb.Address{URL: url}.CommandPool("test")
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return database{t, conn, outboxdb.New(pool, outboxdb.DefaultSchema)}
}

func newDatabase(t *testing.T, setup string) database {
	t.Parallel()
	db := open(t, testenv.SharedPostgres(t).NewOutbox(t))
	db.exec(setup)
	return db
}

func (db database) try(sql string) error {
	_, err := db.conn.Exec(db.Context(), sql)
	return err
}

func (db database) exec(sql string) {
	db.Helper()
	require.NoError(db, db.try(sql))
}

func (db database) values(sql string) []string {
	db.Helper()
	rows, _ := db.conn.Query(db.Context(), sql)
	values, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(db, err)
	return values
}

// messages returns the columns of each message in order, joined by "|".
func (db database) messages(columns string) []string {
	db.Helper()
	return db.values("SELECT array_to_string(ARRAY[" + columns + "]::text[], '|', 'NULL') FROM outbox.messages ORDER BY seq")
}

func (db database) script(r Request) string {
	db.Helper()
	script, err := SQL(db.Context(), db.outbox, r)
	require.NoError(db, err)
	return script
}

func usual(table string) Request { return Request{Router: DefaultRouter(), Table: table} }

func event(key string) string {
	return "INSERT INTO outboxevent VALUES (gen_random_uuid(), 'Order', '" + key + "', 'Created', '{}');"
}

func TestATableCanFeedOutboxesInTwoSchemas(t *testing.T) {
	db := newDatabase(t, "CREATE TABLE outboxevent "+usualColumns)
	url := schematest.Add(t, db.conn.Config().ConnString(), schematest.Odd)
	pool, err := outboxdb.Address{URL: url}.CommandPool("test")
	require.NoError(t, err)
	defer pool.Close()
	other := database{t, db.conn, outboxdb.New(pool, schematest.Odd)}
	db.exec(db.script(usual("outboxevent")) + other.script(usual("outboxevent")) + event("k"))
	assert.Equal(t, []string{"k", "k"},
		db.values("SELECT key FROM outbox.messages UNION ALL SELECT key FROM "+pgx.Identifier{schematest.Odd, "messages"}.Sanitize()))
}

func TestCommittedInsertsAreCopiedAsInserted(t *testing.T) {
	db := newDatabase(t, "CREATE TABLE outboxevent "+usualColumns+";"+event("before"))
	db.exec(db.script(usual("public.outboxevent")))
	db.exec(db.script(usual(" Public.OutboxEvent ")))
	assert.Len(t, db.values("SELECT tgname::text FROM pg_trigger WHERE tgrelid = 'outboxevent'::regclass"), 1)

	db.exec(`BEGIN; INSERT INTO outboxevent VALUES ('` + someID + `', 'PurchaseOrder', '1', 'Created', '{"b":"\\","a":1}');
		UPDATE outboxevent SET payload = '2'; DELETE FROM outboxevent;
		SAVEPOINT s;` + event("undone") + "ROLLBACK TO s; COMMIT")
	db.exec("BEGIN;" + event("rolled back") + "ROLLBACK")
	assert.Equal(t, []string{someID + `|default|outbox.event.PurchaseOrder|1|{"a": 1, "b": "\\"}|NULL|NULL`},
		db.messages("id, destination, topic, key, payload, type, headers"))

	// A value stored outside its row outlives the row's deletion.
	const large = "(SELECT jsonb_agg(md5(n::text)) FROM generate_series(1, 5000) n)"
	db.exec("BEGIN; INSERT INTO outboxevent VALUES (gen_random_uuid(), 'Order', NULL, NULL, " + large + "); DELETE FROM outboxevent; COMMIT")
	assert.Equal(t, []string{"1|false", "NULL|true"}, db.messages("key, payload = "+large+"::text"))
}

func TestInsertsOfAReplicaSessionAreCopied(t *testing.T) {
	db := newDatabase(t, "CREATE TABLE outboxevent "+usualColumns+" PARTITION BY HASH (id)")
	db.exec(db.script(usual("outboxevent")))
	db.exec("CREATE TABLE part PARTITION OF outboxevent FOR VALUES WITH (MODULUS 1, REMAINDER 0)")
	db.exec("SET session_replication_role = replica;" + event("k"))
	assert.Equal(t, []string{"k"}, db.messages("key"))
}

// An ORM may insert the event before it locks the entity.
func TestOrderIsThatOfTheCommits(t *testing.T) {
	db := newDatabase(t, "CREATE TABLE outboxevent "+usualColumns+" PARTITION BY HASH (id);"+
		"CREATE TABLE part PARTITION OF outboxevent FOR VALUES WITH (MODULUS 1, REMAINDER 0)")
	db.exec(db.script(usual("outboxevent")))
	db.exec("BEGIN;" + event("second") + event("third"))
	open(t, db.conn.Config().ConnString()).exec(event("first"))
	db.exec("COMMIT")
	assert.Equal(t, []string{"first", "second", "third"}, db.messages("key"))
}

func TestWritersNeedNoGrantButTheInstallerDoes(t *testing.T) {
	db := newDatabase(t, `CREATE ROLE adopt_owner; CREATE ROLE adopt_writer; GRANT CREATE ON SCHEMA public TO adopt_owner;
		SET ROLE adopt_owner; CREATE TABLE outboxevent `+usualColumns+`; GRANT INSERT ON outboxevent TO adopt_writer`)
	script := db.script(usual("outboxevent"))
	require.ErrorContains(t, db.try(script), "permission denied for schema outbox")
	db.exec("ROLLBACK")

	db.exec("RESET ROLE; GRANT USAGE ON SCHEMA outbox TO adopt_owner; GRANT SELECT, INSERT ON outbox.messages TO adopt_owner; SET ROLE adopt_owner")
	db.exec(script)
	db.exec("SET ROLE adopt_writer")
	db.exec(event("1"))
	db.exec("RESET ROLE")
	assert.Equal(t, []string{"1"}, db.messages("key"))
	assert.Equal(t, []string{"false"},
		db.values("SELECT has_function_privilege('adopt_writer', tgfoid, 'EXECUTE')::text FROM pg_trigger WHERE tgrelid = 'outboxevent'::regclass"))

	_, undo, _ := strings.Cut(script, "-- To undo:")
	db.exec(undo)
	db.exec(event("2"))
	assert.Equal(t, []string{"1"}, db.messages("key"))
}

func TestAwkwardNamesStayNames(t *testing.T) {
	name := `Ev"ents'; $body$ :x \` + strings.Repeat("ü", 21)
	table := pgx.Identifier{"My Shop", name}.Sanitize()
	db := newDatabase(t, `CREATE SCHEMA "My Shop"; CREATE DOMAIN code AS char(3); CREATE TYPE kind AS ENUM ('Order');
		CREATE TABLE `+table+` ("ID" uuid, "select" kind, "a""b" code, "$body$ %s" text COLLATE "POSIX", "Tenant" bool, tenant int)`)
	request := Request{Table: table, Destination: `it's\ $_body$`, Router: Router{
		IDColumn: "id", RouteColumn: " select ", KeyColumn: `"a""b"`, PayloadColumn: "$body$ %s", Bytea: "bytes", TombstoneOnEmpty: true,
		Topic: "'$1.${routedByValue}", Headers: []string{`Tenant:header:it's\, tenant : HEADER`, "$body$ %s"},
	}}
	script := db.script(request)
	request.Table = "My Shop." + name
	assert.Equal(t, script, db.script(request))

	psql := exec.CommandContext(t.Context(), testenv.SharedPostgres(t).Bin("psql"), "-X", "-v", "ON_ERROR_STOP=1", db.conn.Config().ConnString())
	psql.Env = []string{"PGCLIENTENCODING=LATIN1"}
	psql.Stdin = strings.NewReader(script)
	out, err := psql.CombinedOutput()
	require.NoError(t, err, "%s", out)
	db.exec("INSERT INTO " + table + " VALUES ('" + someID + "', 'Order', 'k', 'body', true, NULL)")
	assert.Equal(t, []string{someID + `|it's\ $_body$|'Order.Order|k  |body|{"it's\\": "true", "tenant": null, "$body$ %s": "body"}`},
		db.messages("id, destination, topic, key, payload, headers"))
}

func TestPayloads(t *testing.T) {
	db := newDatabase(t, "CREATE TABLE e (id uuid DEFAULT gen_random_uuid(), aggregateid text, words text, bytes bytea)")
	for _, c := range []struct {
		column, bytea string
		tombstones    bool
		want          []string
	}{
		{"words", "bytes", false, []string{" a\\ |NULL", " \t\r\n|NULL", "NULL|NULL"}},
		{"words", "hex", true, []string{" a\\ |NULL", "NULL|NULL", "NULL|NULL"}},
		{"bytes", "bytes", true, []string{`NULL|\x` + strings.Repeat("fbff00", 20), `NULL|\x`, "NULL|NULL"}},
		{"bytes", "base64", false, []string{strings.Repeat("+/8A", 20) + "|NULL", "|NULL", "NULL|NULL"}},
		{"bytes", "Base64-URL-Safe", true, []string{strings.Repeat("-_8A", 20) + "|NULL", "NULL|NULL", "NULL|NULL"}},
	} {
		r := usual("e")
		r.Topic, r.PayloadColumn, r.Bytea, r.TombstoneOnEmpty = "_fixed", c.column, c.bytea, c.tombstones
		db.exec(db.script(r))
		db.exec(`DELETE FROM outbox.messages;
			INSERT INTO e (words, bytes) VALUES (' a\ ', decode(repeat('fbff00', 20), 'hex')), (E' \t\r\n', ''), (NULL, NULL)`)
		assert.Equal(t, c.want, db.messages("payload, payload_binary"), c)
	}
}

func TestRowsThatCannotBeCopiedFailTheirTransaction(t *testing.T) {
	db := newDatabase(t, "CREATE TABLE e (id varchar(36), aggregatetype text, aggregateid text, payload text)")
	r := usual("e")
	r.TextID = true
	db.exec(db.script(r))
	for range 2 {
		db.exec("INSERT INTO e VALUES ('" + someID + "', 'Order', '1', 'a')")
	}
	for row, want := range map[string]string{
		"'" + someID + "', 'Order', '1', 'b'":                  "already exists, with other content",
		"'" + strings.ToUpper(someID) + "', 'Order', '1', 'a'": "not a UUID in lower case",
		"'event-7', 'Order', '1', 'a'":                         "the id event-7 in e is not a UUID",
		"NULL, 'Order', '1', 'a'":                              "not a UUID",
		"gen_random_uuid(), NULL, '1', 'a'":                    "NULL in the column that names its topic",
	} {
		assert.ErrorContains(t, db.try("INSERT INTO e VALUES ("+row+")"), want)
	}
	assert.ErrorContains(t, db.try("INSERT INTO e VALUES (gen_random_uuid(), 'Order', '1', 'a'); TRUNCATE e"), "pending trigger events")
	assert.Equal(t, []string{someID + "|a"}, db.messages("id, payload"))
}

func TestRefusals(t *testing.T) {
	db := newDatabase(t, "CREATE TABLE e "+usualColumns+`; CREATE VIEW v AS TABLE e; CREATE TABLE U&"a\000Ab" (LIKE e);
		ALTER TABLE e ADD n bigint, ADD at timestamptz, ADD amount numeric`)
	for want, change := range map[string]func(*Request){
		`the table "shop.e" does not exist`:       func(r *Request) { r.Table = "shop.e" },
		`"e; DROP TABLE e"`:                       func(r *Request) { r.Table = "e; DROP TABLE e" },
		`"public"."v" is not a table`:             func(r *Request) { r.Table = "v" },
		"the relay's own table":                   func(r *Request) { r.Table = "outbox.messages" },
		"cannot be printed":                       func(r *Request) { r.Table = "\"a\nb\"" },
		`no column "uid" for the id; it has id, `: func(r *Request) { r.IDColumn = "uid" },
		`no column "body" for the payload`:        func(r *Request) { r.KeyColumn, r.PayloadColumn = "entity", "body" },
		`no column "kind" for the topic`:          func(r *Request) { r.RouteColumn = "kind" },
		`no column "tenant" for a header`:         func(r *Request) { r.Headers = []string{"tenant"} },
		`the int8 column "n" as the id`:           func(r *Request) { r.IDColumn, r.TextID = "n", true },
		"pass --text-id":                          func(r *Request) { r.IDColumn = "type" },
		`the numeric column "amount" as the key`:  func(r *Request) { r.KeyColumn = "amount" },
		`the timestamptz column "at" as a header`: func(r *Request) { r.Headers = []string{"at"} },
		`cannot match "type:envelope"`:            func(r *Request) { r.Headers = []string{"type:envelope"} },
		`cannot match "n:partition"`:              func(r *Request) { r.Headers = []string{"n:partition"} },
		"COLUMN:header:NAME":                      func(r *Request) { r.Headers = []string{"type:eventType"} },
		"are the relay's own":                     func(r *Request) { r.Headers = []string{"type:header:Outbox-Type"} },
		"one header of each name":                 func(r *Request) { r.Headers = []string{"type", "n:header:type"} },
		"only ${routedByValue}":                   func(r *Request) { r.Topic = "a.${type}" },
		"single quotes":                           func(r *Request) { r.Topic = "outbox.event." },
		`"shop..v1" looks cut short`:              func(r *Request) { r.Topic = "shop..v1" },
		`the bytea mode "octal"`:                  func(r *Request) { r.Bytea = "octal" },
		"limit of 255":                            func(r *Request) { r.Destination = strings.Repeat("d", 256) },
	} {
		r := usual("e")
		change(&r)
		script, err := SQL(t.Context(), db.outbox, r)
		assert.ErrorContains(t, err, want)
		assert.Empty(t, script)
	}
}
