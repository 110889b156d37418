//go:build debezium

package adopt

import (
	"context"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	busyTopic     = "outbox.event.Busy"
	router        = "transforms.outbox."
	jsonConverter = "org.apache.kafka.connect.json.JsonConverter"
	byteaColumns  = "(id uuid PRIMARY KEY, aggregatetype text, aggregateid bigint, payload bytea)"
	byteaRows     = `('x', -1, '\x00ff5c'::bytea), ('x', 2, decode(repeat('fbff00', 40), 'hex')), ('x', 3, ''), ('x', 4, ' '), ('x', 5, NULL)`
	jsonRow       = `('x', '42', NULL, '{"b": null, "a": 1.50}'::jsonb)`
)

// A setup is a connector on a table of its own. Its rows lack only the id.
type setup struct {
	name, columns, rows string
	settings            map[string]string
	// differs holds Debezium's one record, where the relay's is known to be another.
	differs *record
}

var setups = []setup{
	{name: "outbox", columns: usualColumns, rows: `
		('Order', '1', 'Created', '{"z":1.50,"a":["\\","\u00e9\n","注文😀",null]}'::jsonb), ('order', 'größe😀', NULL, '"text"'),
		('Order', '', NULL, 'null'), ('Order', NULL, NULL, '{}'), ('Order', ' a"b ', NULL, NULL),
		('Order', 'large', NULL, (SELECT jsonb_agg(md5(n::text)) FROM generate_series(1, 5000) n))
		UNION ALL SELECT 'Order', 'key-' || n, NULL, to_jsonb(n) FROM generate_series(1, 100) n`},
	{
		name:    "renamed",
		columns: `(uid uuid PRIMARY KEY, "Kind" kind, entity char(4), body text, note code, n int, flag bool, ref uuid, doc json)`,
		rows: `('Order'::kind, 'a', E' {"a" : 1}\r\n', 'ü"\', -7, true, gen_random_uuid(), '{"a" : "b"}'::json),
			('Order', 'b', '', '', 0, false, NULL, NULL), ('Order', 'c', E' \t\n\x01', '007', NULL, NULL, NULL, NULL),
			('Order', 'd', U&'\00A0', NULL, NULL, NULL, NULL, NULL), ('Order', 'e', NULL, NULL, NULL, NULL, NULL, NULL)`,
		settings: map[string]string{
			router + "table.field.event.id": "uid", router + "table.field.event.key": "entity",
			router + "table.field.event.payload": "body", router + "route.by.field": "Kind",
			router + "route.topic.replacement": "${routedByValue}-$1.v1", router + "route.tombstone.on.empty.payload": "true",
			router + "table.fields.additional.placement": "note:header:type,n:header,flag:header,ref:header,doc:header,Kind:header",
		},
	},
	{name: "bytes", columns: byteaColumns, rows: byteaRows, settings: map[string]string{
		"value.converter": "io.debezium.converters.BinaryDataConverter", router + "route.tombstone.on.empty.payload": "true",
	}},
	{name: "base64", columns: byteaColumns, rows: byteaRows, settings: map[string]string{"binary.handling.mode": "base64"}},
	{name: "urlsafe", columns: byteaColumns, rows: byteaRows, settings: map[string]string{"binary.handling.mode": "base64-url-safe"}},
	{name: "hex", columns: byteaColumns, rows: byteaRows, settings: map[string]string{
		"binary.handling.mode": "hex", router + "route.tombstone.on.empty.payload": "true",
	}},

	// The differences that docs/debezium.md states.
	{
		name: "defaulted", columns: "(id uuid PRIMARY KEY, aggregatetype text, aggregateid text, payload text DEFAULT 'none')",
		rows: "('x', '42', NULL)", differs: &record{Key: []byte("42"), Value: []byte("none")},
	},
	{
		name: "quoted", columns: usualColumns, rows: jsonRow,
		settings: map[string]string{"key.converter": jsonConverter, "value.converter": jsonConverter, "value.converter.schemas.enable": "false"},
		differs: &record{
			Key:   []byte(`{"schema":{"type":"string","optional":true},"payload":"42"}`),
			Value: []byte(`"{\"a\": 1.50, \"b\": null}"`),
		},
	},
	{
		name: "expanded", columns: usualColumns, rows: jsonRow,
		settings: map[string]string{
			"key.converter": jsonConverter, "key.converter.schemas.enable": "false",
			"value.converter": jsonConverter, "value.converter.schemas.enable": "false", router + "table.expand.json.payload": "true",
		},
		differs: &record{Key: []byte(`"42"`), Value: []byte(`{"a":1.5}`)},
	},
}

// TestAgainstDebezium follows the cut-over of docs/debezium.md under a busy
// writer. Both send the rows written in the overlap, and those are compared.
func TestAgainstDebezium(t *testing.T) {
	schema := "CREATE TYPE kind AS ENUM ('Order'); CREATE DOMAIN code AS text;"
	topics := []string{"outbox.event.Order", "outbox.event.order", "Order-Order.v1"}
	for _, s := range setups {
		schema += "CREATE TABLE " + s.name + s.columns + ";"
		topics = append(topics, s.name)
	}
	c := newCluster(t, schema, append(topics, busyTopic))
	for _, s := range setups[1:] {
		c.addConnector(s.name, s.settings)
	}
	c.awaitSQL("count(*) = $1 FROM pg_stat_replication WHERE state = 'streaming'", len(setups))

	stopWriter := c.startBusyWriter()
	c.awaitRecords(3, []string{busyTopic})
	for _, s := range setups {
		if s.differs == nil {
			c.adopt(s.name)
		}
	}
	adopted := c.values("SELECT pg_current_wal_lsn()::text")[0]
	written := 0
	for _, s := range setups {
		results, err := c.conn.PgConn().Exec(t.Context(), fmt.Sprintf(
			"INSERT INTO %s SELECT gen_random_uuid(), * FROM (VALUES %s) rows; DELETE FROM %[1]s", s.name, s.rows)).ReadAll()
		require.NoError(t, err, s.name)
		written += int(results[0].CommandTag.RowsAffected())
	}
	c.awaitRecords(written, topics)
	require.NoError(t, c.connect.Pause(t.Context()))
	c.awaitSQL("confirmed_flush_lsn > $1::text::pg_lsn FROM pg_replication_slots WHERE NOT active", adopted)
	c.startRelay()
	c.awaitSQL("EXISTS (SELECT FROM outbox.messages WHERE status = 'sent')")
	busy := stopWriter()
	c.awaitSQL("bool_and(status = 'sent') FROM outbox.messages")

	records := c.dump()
	checkNoGap(t, records, busy)
	compare(t, records, written)
}

// startBusyWriter commits events numbered from 0. Its stop returns how many.
func (c cluster) startBusyWriter() (stop func() int) {
	writer := open(c.T, c.conn.Config().ConnString())
	ctx, cancel := context.WithTimeout(c.Context(), 3*patience)
	var running sync.WaitGroup
	count := 0
	running.Go(func() {
		for ; ctx.Err() == nil; count++ {
			assert.NoError(c, writer.try(fmt.Sprintf(`
				INSERT INTO outbox VALUES (gen_random_uuid(), 'Busy', 'one key', NULL, '%d');
				DELETE FROM outbox WHERE aggregatetype = 'Busy'`, count)))
			time.Sleep(20 * time.Millisecond)
		}
	})
	stop = func() int {
		cancel()
		running.Wait()
		return count
	}
	c.Cleanup(func() { stop() })
	return stop
}

func (r record) byRelay() bool { return r.Headers["outbox-seq"] != nil }

func checkNoGap(t *testing.T, records []record, committed int) {
	var firstByRelay []bool
	for _, r := range records {
		if r.Topic != busyTopic {
			continue
		}
		n, err := strconv.Atoi(string(r.Value))
		require.NoError(t, err)
		require.LessOrEqual(t, n, len(firstByRelay), "an event came before an earlier one")
		if n == len(firstByRelay) {
			firstByRelay = append(firstByRelay, r.byRelay())
		}
	}
	require.Len(t, firstByRelay, committed)
	assert.False(t, firstByRelay[0], "Debezium began")
	assert.True(t, firstByRelay[committed-1], "the relay took over")
	t.Logf("%d events crossed the cut-over in order", committed)
}

func compare(t *testing.T, records []record, written int) {
	debezium, relay := map[string]record{}, map[string]record{}
	for _, r := range records {
		sender, ownHeaders := debezium, "__debezium."
		if r.byRelay() {
			sender, ownHeaders = relay, "outbox-"
		}
		if !r.byRelay() {
			require.Contains(t, r.Headers, "__debezium.context.connectorName")
		}
		if !r.byRelay() && r.Topic == "Order-Order.v1" {
			require.Contains(t, r.Headers, "ref", "Debezium sends a header even for NULL")
		}
		maps.DeleteFunc(r.Headers, func(name string, value []byte) bool {
			return strings.HasPrefix(name, ownHeaders) || value == nil
		})
		if r.Key == nil {
			r.Partition = -1 // either picks any
		}
		if r.Topic != busyTopic {
			sender[string(r.Headers["id"])] = r
		}
	}
	require.Len(t, debezium, written)
	for _, s := range setups {
		for id, r := range debezium {
			if s.differs != nil && r.Topic == s.name {
				assert.Equal(t, string(s.differs.Key), string(r.Key), s.name)
				assert.Equal(t, string(s.differs.Value), string(r.Value), s.name)
				delete(debezium, id)
			}
		}
	}
	require.Len(t, relay, len(debezium))
	for id, want := range debezium {
		assert.Equal(t, want, relay[id])
	}
	t.Logf("%d records compared", len(debezium))
}
