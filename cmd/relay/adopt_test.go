package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestAdoptDebezium(t *testing.T) {
	t.Parallel()
	url := testenv.SharedPostgres(t).NewOutbox(t)
	env := "RELAY_DATABASE_URL=" + url
	mustQuery(t, url, "CREATE TABLE events (uid text, kind text, entity int, body bytea, tenant text)")

	script := start(t, "adopt-debezium --table events --id-column uid --text-id --key-column entity --route-column kind "+
		"--payload-column body --bytea hex --tombstone-on-empty --topic ${routedByValue}.v1 --header tenant "+
		"--header kind:header:Kind --destination kafka", env).exits(0).stdout.String()
	assert.Equal(t, "0", mustQuery(t, url, "SELECT count(*) FROM pg_trigger WHERE tgrelid = 'events'::regclass"), "it only prints")
	mustQuery(t, url, script)
	mustQuery(t, url, `INSERT INTO events VALUES (gen_random_uuid(), 'Order', 7, '\x00ff', 'acme'), (gen_random_uuid(), 'Order', 8, '', 'acme')`)
	assert.Equal(t, `kafka Order.v1 7 00ff {"Kind": "Order", "tenant": "acme"}; kafka Order.v1 8 {"Kind": "Order", "tenant": "acme"}`,
		mustQuery(t, url, "SELECT string_agg(concat_ws(' ', destination, topic, key, payload, headers), '; ' ORDER BY seq) FROM outbox.messages"))

	connector := filepath.Join(t.TempDir(), "connector.json")
	require.NoError(t, os.WriteFile(connector, []byte(`{"transforms": "o", "database.password": "hunter2",
		"transforms.o.type": "io.debezium.transforms.outbox.EventRouter", "transforms.o.table.expand.json.payload": true}`), 0o600))
	for args, want := range map[string]string{
		"":                       "--table public.outboxevent",
		"--table public.missing": `"public.missing" does not exist`,
		"--table events":         `no column "aggregateid"`,
		"--table events --connector " + connector:                "cannot match transforms.o.table.expand.json.payload",
		"--table events --connector " + connector + " --topic t": "[connector topic]",
	} {
		p := start(t, "adopt-debezium "+args, env).exits(1)
		assert.Contains(t, p.stderr.String(), want)
		assert.NotContains(t, p.stderr.String(), "hunter2")
		assert.Empty(t, p.stdout.String())
	}
}
