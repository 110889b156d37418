package adopt

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const bareConnector = `"database.password": "hunter2", "transforms": "box", "transforms.box.type": "` + routerClass + `"`

func TestConnectorSettingsAreTaken(t *testing.T) {
	router, warnings, err := ReadConnector(strings.NewReader("{" + bareConnector + "}"))
	require.NoError(t, err)
	assert.Equal(t, DefaultRouter(), router)
	assert.Len(t, warnings, 2, "the worker's converters are unknown")

	router, warnings, err = ReadConnector(strings.NewReader("\uFEFF" + `{"name": "shop",` + "\r\n" + `"config": {` + bareConnector + `,
		"key.converter": "` + stringConverter + `", "value.converter": "io.debezium.converters.BinaryDataConverter",
		"key.converter.encoding": "utf-8", "header.converter": null, "binary.handling.mode": "hex", "tasks.max": 1,
		"transforms.box.table.field.event.id": " uid ", "transforms.box.table.field.event.key": "entity",
		"transforms.box.table.field.event.payload": "body", "transforms.box.route.by.field": "kind",
		"transforms.box.route.topic.replacement": "${routedByValue}.v1", "transforms.box.route.topic.regex": "(?<routedByValue>.*)",
		"transforms.box.table.fields.additional.placement": "a:header,b:header:B", "transforms.box.table.expand.json.payload": false,
		"transforms.box.route.tombstone.on.empty.payload": "TRUE", "transforms.box.table.field.event.timestamp": ""}}`))
	require.NoError(t, err)
	assert.Empty(t, warnings)
	assert.Equal(t, Router{
		IDColumn: "uid", KeyColumn: "entity", PayloadColumn: "body", RouteColumn: "kind", Topic: "${routedByValue}.v1",
		Headers: []string{"a:header,b:header:B"}, Bytea: "hex", TombstoneOnEmpty: true,
	}, router)
}

func TestConnectorSettingsAreRefusedByName(t *testing.T) {
	for name, value := range map[string]string{
		"transforms.box.table.expand.json.payload":        "true",
		"transforms.box.table.field.event.timestamp":      "at",
		"transforms.box.route.tombstone.on.empty.payload": "${env:TOMBSTONES}",
		"transforms.box.route.topic.regex":                "(?<routedByValue>.*)Event",
		"transforms.box.tracing.span.context.field":       "span",
		"key.converter":                             "org.apache.kafka.connect.json.JsonConverter",
		"value.converter":                           "io.confluent.connect.avro.AvroConverter",
		"header.converter":                          "JsonConverter",
		"value.converter.encoding":                  "UTF-16",
		"converters":                                "mine",
		"column.truncate.to.20.chars":               "public.outboxevent.payload",
		"producer.override.partitioner.class":       "example.Mine",
		"producer.override.partitioner.ignore.keys": "true",
	} {
		_, _, err := ReadConnector(strings.NewReader(`{` + bareConnector + `, "` + name + `": "` + value + `"}`))
		assert.ErrorContains(t, err, "cannot match "+name+":")
	}
}

func TestUnusableConnectorFiles(t *testing.T) {
	for file, want := range map[string]string{
		`{` + bareConnector + `, "transforms": "box, rename"}`:                       `cannot match the transform "rename"`,
		`{` + bareConnector + `, "column.mask.hash.SHA-256.with.salt.hunter2": "a"}`: "cannot match column.mask.hash.SHA-256:",
		`{"database.password": "hunter2"}`:                                           routerClass,
		"database.password=hunter2":                                                  "not a JSON object",
		"":                                                                           "not a JSON object",
		strings.Repeat(" ", maxConnectorBytes+1):                                     "over 1 MiB",
	} {
		_, _, err := ReadConnector(strings.NewReader(file))
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}
