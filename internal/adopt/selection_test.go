package adopt

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestWhatDecidesDebeziumsRowsOrBytesIsMatchedOrRefused(t *testing.T) {
	const binary = `"value.converter": "io.debezium.converters.BinaryDataConverter", "value.converter.delegate.converter.type": `
	const filtered = `CREATE PUBLICATION mine FOR TABLE outboxevent WHERE (aggregatetype = 'Order')`
	for name, test := range map[string]struct{ sql, settings, refused string }{
		"children":               {sql: `CREATE TABLE january () INHERITS (outboxevent)`, refused: "january"},
		"a row filter":           {sql: filtered, refused: "row filter of the publication mine"},
		"another's row filter":   {sql: filtered, settings: `"publication.name": "other"`},
		"no inserts":             {sql: `CREATE PUBLICATION mine FOR TABLE outboxevent WITH (publish = 'update')`, refused: "publication mine"},
		"a column list":          {sql: `CREATE PUBLICATION mine FOR TABLE outboxevent (id, aggregatetype, aggregateid)`, refused: `column "payload"`},
		"a plain publication":    {sql: `CREATE PUBLICATION mine FOR ALL TABLES`},
		"an unlogged table":      {sql: `ALTER TABLE outboxevent SET UNLOGGED`, refused: "unlogged"},
		"a JSON delegate":        {settings: binary + `"org.apache.kafka.connect.json.JsonConverter"`, refused: "delegate.converter.type"},
		"a string delegate":      {settings: binary + `"` + stringConverter + `"`},
		"a delegate for nothing": {sql: `ALTER TABLE outboxevent ALTER payload TYPE bytea USING NULL`, settings: binary + `"JsonConverter"`},
		"skipped inserts":        {settings: `"skipped.operations": "t, c"`, refused: "skipped.operations"},
		"skipped deletes":        {settings: `"skipped.operations": "d"`},
		"an excluded column":     {settings: `"column.exclude.list": "public\\.outboxevent\\.pay.*"`, refused: "column.exclude.list"},
		"another table's column": {settings: `"column.exclude.list": "public.users.payload"`},
		"a column not included":  {settings: `"column.include.list": "public.outboxevent.(id|aggregate.*)"`, refused: "column.include.list"},
		"an included table":      {settings: `"table.include.list": "a.b, PUBLIC.outbox.*", "schema.include.list": "public"`},
		"a table not included":   {settings: `"table.include.list": "public.outbox"`, refused: "table.include.list"},
		"an excluded table":      {settings: `"table.exclude.list": "public.outbox.*"`, refused: "table.exclude.list"},
		"a schema not included":  {settings: `"schema.include.list": "shop"`, refused: "schema.include.list"},
		"an excluded schema":     {settings: `"schema.exclude.list": "pub.*"`, refused: "schema.exclude.list"},
		"others excluded":        {settings: `"schema.exclude.list": "pub", "table.exclude.list": "outboxevent"`},
		"an interceptor":         {settings: `"producer.override.interceptor.classes": "example.Mine"`, refused: "interceptor.classes"},
	} {
		t.Run(name, func(t *testing.T) {
			db := newDatabase(t, "CREATE TABLE outboxevent "+usualColumns+";"+test.sql)
			router, _, err := ReadConnector(strings.NewReader("{" + strings.TrimSuffix(bareConnector+","+test.settings, ",") + "}"))
			if err == nil {
				_, err = SQL(t.Context(), db.outbox, Request{Router: router, Table: "outboxevent"})
			}
			if test.refused == "" {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, test.refused)
			}
		})
	}
}
