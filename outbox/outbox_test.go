package outbox_test

import (
	"bytes"
	"context"
	"database/sql"
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/migrate"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/outbox"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func connect(t *testing.T, url string) *pgx.Conn {
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

func newOutbox(t *testing.T) *pgx.Conn { return connect(t, testenv.SharedPostgres(t).NewOutbox(t)) }

func commit(t *testing.T, conn *pgx.Conn, messages ...outbox.Message) (ids []string, err error) {
	err = pgx.BeginFunc(t.Context(), conn, func(tx pgx.Tx) error {
		ids, err = outbox.Enqueue(t.Context(), tx, messages...)
		return err
	})
	return ids, err
}

func column[T any](t *testing.T, conn *pgx.Conn, expression string) []T {
	rows, _ := conn.Query(t.Context(), "SELECT "+expression+" FROM outbox.messages ORDER BY seq")
	values, err := pgx.CollectRows(rows, pgx.RowTo[T])
	require.NoError(t, err)
	return values
}

func TestOnlyTransactionsFit(t *testing.T) {
	var _ outbox.Tx = pgx.Tx(nil)
	var _ outbox.SQLTx = (*sql.Tx)(nil)
	for _, other := range []any{&pgx.Conn{}, &pgxpool.Pool{}, &pgxpool.Conn{}, &sql.DB{}, &sql.Conn{}} {
		assert.False(t, reflect.TypeOf(other).Implements(reflect.TypeFor[outbox.Tx]()), "%T", other)
		assert.False(t, reflect.TypeOf(other).Implements(reflect.TypeFor[outbox.SQLTx]()), "%T", other)
	}
}

func TestBytesSurviveEveryDriverMode(t *testing.T) {
	texts := []string{"", `{"b":1,"b":2, "a":"\u0000","n":12345678901234567890}`, `\x41\\ '$1" <&>`, "é🙂\u2028\uFFFD\r\n"}
	binaries := []string{"\x00", "a\x00b", "\xff\xfe", "\xed\xa0\x80"}
	messages := []outbox.Message{{Topic: "t"}}
	want, columns := [][]byte{nil}, []string{"neither"}
	for i, payload := range append(texts, binaries...) {
		messages = append(messages, outbox.Message{Topic: "t", Payload: []byte(payload)})
		want = append(want, []byte(payload))
		columns = append(columns, map[bool]string{true: "text", false: "binary"}[i < len(texts)])
	}
	reader := newOutbox(t)
	check := func(t *testing.T, ids []string) {
		assert.Equal(t, ids, column[string](t, reader, "id::text"))
		assert.Equal(t, want, column[[]byte](t, reader, "coalesce(convert_to(payload, 'UTF8'), payload_binary)"))
		assert.Equal(t, columns, column[string](t, reader,
			"CASE WHEN payload IS NOT NULL THEN 'text' WHEN payload_binary IS NOT NULL THEN 'binary' ELSE 'neither' END"))
		_, err := reader.Exec(t.Context(), "DELETE FROM outbox.messages")
		require.NoError(t, err)
	}

	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheStatement, pgx.QueryExecModeCacheDescribe,
		pgx.QueryExecModeDescribeExec, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol} {
		t.Run(mode.String(), func(t *testing.T) {
			config := reader.Config()
			config.DefaultQueryExecMode = mode
			conn, err := pgx.ConnectConfig(t.Context(), config)
			require.NoError(t, err)
			defer func() { _ = conn.Close(t.Context()) }()
			ids, err := commit(t, conn, messages...)
			require.NoError(t, err)
			check(t, ids)

			db := stdlib.OpenDB(*config)
			defer func() { _ = db.Close() }()
			tx, err := db.BeginTx(t.Context(), nil)
			require.NoError(t, err)
			ids, err = outbox.EnqueueSQL(t.Context(), tx, messages...)
			require.NoError(t, err)
			require.NoError(t, tx.Commit())
			check(t, ids)
		})
	}
}

func TestBytesSurviveALatin1Database(t *testing.T) {
	server := testenv.SharedPostgres(t)
	name := "latin" + strings.ReplaceAll(uuid.NewString(), "-", "")
	require.NoError(t, server.Exec(t.Context(), "postgres", "CREATE DATABASE "+name+" TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'"))
	var schema strings.Builder
	require.NoError(t, migrate.Print(&schema, "outbox"))
	require.NoError(t, server.Exec(t.Context(), name, schema.String()))
	conn := connect(t, server.URL(name))

	_, err := commit(t, conn,
		outbox.Message{Topic: "t", Key: "é", Payload: []byte("🙂")}, outbox.Message{Topic: "t", Payload: []byte("plain")})
	require.NoError(t, err)
	assert.Equal(t, [][]byte{[]byte("🙂"), nil}, column[[]byte](t, conn, "payload_binary"))
	assert.Equal(t, [][]byte{nil, []byte("plain")}, column[[]byte](t, conn, "convert_to(payload, 'UTF8')"))
	assert.Equal(t, [][]byte{[]byte("é"), nil}, column[[]byte](t, conn, "convert_to(key, 'UTF8')"))
}

func TestEveryFieldReachesItsColumn(t *testing.T) {
	conn := newOutbox(t)
	id := uuid.NewString()
	ids, err := commit(t, conn, outbox.Message{
		Topic: "to", Key: `k'"\`, Payload: []byte("p"), Type: "ty", ContentType: "c", Headers: map[string]string{"h": "é"},
		ID: strings.ToUpper(id), Destination: "d", Exchange: "e", LockKey: true,
		Properties: map[string]any{"app_id": `\u0000`, "timestamp": time.Unix(0, 0).UTC(), "key_base64": []byte{255}, "expiration_ms": time.Second},
		DeliverAt:  time.Unix(1, 500_000_000).In(time.FixedZone("odd", 3617)), ExpiresAt: time.Unix(2, 0),
	}, outbox.Message{Topic: "bare", Headers: map[string]string{}})
	require.NoError(t, err)
	assert.Equal(t, id, ids[0])
	assert.Equal(t, []string{`to k'"\ p ty c {"h": "é"} d e 1.5 2 scheduled`, "bare default pending"},
		column[string](t, conn, `concat_ws(' ', topic, key, payload, type, content_type, headers, destination,
			exchange, date_part('epoch', deliver_at), date_part('epoch', expires_at), status)`))
	assert.Equal(t, []string{`{"app_id": "\\u0000", "timestamp": "1970-01-01T00:00:00Z", "key_base64": "/w==", "expiration_ms": 1000}`, ""},
		column[string](t, conn, `concat(properties)`))

	_, err = commit(t, conn, outbox.Message{Topic: "t", Properties: map[string]any{"headers": map[string]string{"h": "\xff"}}})
	assert.ErrorContains(t, err, `property "headers" must be valid UTF-8`)
}

func TestLockKeyLocksUntilTheTransactionEnds(t *testing.T) {
	tx, err := newOutbox(t).Begin(t.Context())
	require.NoError(t, err)
	_, err = outbox.Enqueue(t.Context(), tx, outbox.Message{Topic: "t", Key: "k", LockKey: true}, outbox.Message{Topic: "t", Key: "l"})
	require.NoError(t, err)
	var locks int
	require.NoError(t, tx.QueryRow(t.Context(), `SELECT count(*) FROM pg_locks
		WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND pid = pg_backend_pid()`).Scan(&locks))
	assert.Equal(t, 1, locks)

	require.NoError(t, tx.Rollback(t.Context()))
	assert.Empty(t, column[string](t, tx.Conn(), "topic"))
}

type countingTx struct {
	pgx.Tx
	trips int
}

func (c *countingTx) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	c.trips++
	return c.Tx.QueryRow(ctx, sql, args...)
}

func TestManyMessagesKeepTheirOrderInFewRoundTrips(t *testing.T) {
	conn := newOutbox(t)
	var messages []outbox.Message
	var types []string
	for i := range 5003 {
		types = append(types, strconv.Itoa(i))
		messages = append(messages, outbox.Message{Topic: "t", Type: types[i]})
	}
	messages[5001].Payload = bytes.Repeat([]byte{0}, 7<<20) // fills a round trip once encoded

	require.NoError(t, pgx.BeginFunc(t.Context(), conn, func(tx pgx.Tx) error {
		counting := &countingTx{Tx: tx}
		none, err := outbox.Enqueue(t.Context(), counting)
		require.NoError(t, err)
		assert.Empty(t, none)

		ids, err := outbox.Enqueue(t.Context(), counting, messages...)
		require.NoError(t, err)
		assert.Equal(t, 3, counting.trips)
		assert.Equal(t, ids, column[string](t, conn, "id::text"))
		return nil
	}))
	assert.Equal(t, types, column[string](t, conn, "type"))
}

func TestDedupKey(t *testing.T) {
	conn := newOutbox(t)
	const id = "94152e3b-a299-8790-b434-97999fef2788"
	message := outbox.Message{Topic: "orders.created", DedupKey: "order-42", Payload: []byte("p")}
	ids, err := commit(t, conn, message, message)
	require.NoError(t, err)
	assert.Equal(t, []string{id, id}, ids)

	message.Payload = []byte("other")
	_, err = commit(t, conn, message)
	require.ErrorIs(t, err, outbox.ErrDedupConflict)
	require.ErrorAs(t, err, new(*pgconn.PgError))
	require.ErrorContains(t, err, id)

	_, err = commit(t, conn, outbox.Message{Topic: "t", ID: id})
	require.ErrorContains(t, err, "messages_pkey")
	require.NotErrorIs(t, err, outbox.ErrDedupConflict)
	assert.Equal(t, []string{"p"}, column[string](t, conn, "payload"))
}

func TestBadMessagesNameTheirFault(t *testing.T) {
	conn := newOutbox(t)
	for want, bad := range map[string]outbox.Message{
		"topic must not be empty":                 {},
		"message 2 of 2: Key must be valid UTF-8": {Topic: "t", Key: "\xff"},
		"Topic must be valid UTF-8 without zero":  {Topic: "t\x00"},
		`header "h" must be valid UTF-8`:          {Topic: "t", Headers: map[string]string{"h": "\xff"}},
		`type uuid: "42"`:                         {Topic: "t", ID: "42"},
		"lock_key needs a key":                    {Topic: "t", LockKey: true},
		"year outside of range":                   {Topic: "t", DeliverAt: time.Unix(1<<40, 0)},
		"key has 2049 bytes":                      {Topic: "t", Key: fmt.Sprintf("%2049s", "")},
	} {
		_, err := commit(t, conn, outbox.Message{Topic: "good"}, bad)
		require.ErrorContains(t, err, want)
	}
	assert.Empty(t, column[string](t, conn, "topic"))
}
