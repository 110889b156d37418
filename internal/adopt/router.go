// Package adopt writes the SQL that feeds outbox.messages from a table made for
// Debezium's outbox event router, so that its consumers get the same records.
package adopt

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// Router holds those settings of Debezium's router that a trigger can match.
type Router struct {
	IDColumn, KeyColumn, PayloadColumn, RouteColumn string
	// Topic has the syntax of route.topic.replacement.
	Topic string
	// Headers has the syntax of table.fields.additional.placement, where
	// ":header" may be left out.
	Headers []string
	// Bytea is a value of binary.handling.mode.
	Bytea            string
	TombstoneOnEmpty bool
	// Delegate is the converter that rewrites a payload unless it is bytes, if there is one.
	Delegate string
	Selection
}

// DefaultRouter returns Debezium's defaults.
func DefaultRouter() Router {
	return Router{
		IDColumn: "id", KeyColumn: "aggregateid", PayloadColumn: "payload", RouteColumn: "aggregatetype",
		Topic: "outbox.event.${routedByValue}", Bytea: "bytes",
	}
}

func unmatched(feature, why string) error {
	return fmt.Errorf("cannot match %s: %s", feature, why)
}

// Under the default route.topic.regex, each of these stands for the whole value.
var routedByValue = regexp.MustCompile(`\$\{routedByValue\}|\$[01]`)

var looseSeparator = regexp.MustCompile(`^[.-]|\.\.|[._-]$`)

// topicParts returns the fixed text around each use of the route column.
func (r Router) topicParts() ([]string, error) {
	pattern := strings.TrimSpace(r.Topic)
	parts := routedByValue.Split(pattern, -1)
	if strings.ContainsAny(strings.Join(parts, ""), `$\{}`) {
		return nil, unmatched(fmt.Sprintf("the topic pattern %q (route.topic.replacement)", pattern),
			"only ${routedByValue} can be filled in")
	}
	// What a shell leaves of a pattern in double quotes has a separator with nothing beside it.
	if pattern == "" || len(parts) == 1 && looseSeparator.MatchString(pattern) {
		return nil, fmt.Errorf("the topic pattern %q looks cut short; put it in single quotes, or the shell removes ${routedByValue}", pattern)
	}
	return parts, nil
}

type header struct{ column, name string }

func (r Router) headers() ([]header, error) {
	var headers []header
	var problems []error
	taken := map[string]bool{}
	for _, entry := range splitList(strings.Join(r.Headers, ",")) {
		column, rest, placed := strings.Cut(entry, ":")
		placement, name, named := strings.Cut(rest, ":")
		if !named {
			name = column
		}
		placement, name = strings.ToLower(strings.TrimSpace(placement)), unquote(name)
		feature := fmt.Sprintf("%q (table.fields.additional.placement)", entry)
		switch {
		case placement == "envelope":
			problems = append(problems, unmatched(feature, "the relay sends the payload with no envelope; place the column in a header"))
		case placement == "partition":
			problems = append(problems, unmatched(feature, "the trigger sets no partition; have writers enqueue with the property partition"))
		case placed && placement != "header" || name == "" || strings.Contains(name, ":"):
			problems = append(problems, fmt.Errorf("the header %q must have the form COLUMN or COLUMN:header:NAME", entry))
		case name == "id" || strings.HasPrefix(strings.ToLower(name), "outbox-"):
			problems = append(problems, unmatched(feature, "the headers id and outbox-* are the relay's own; leave it out or rename it"))
		case taken[name]:
			problems = append(problems, unmatched(feature, "a message has one header of each name"))
		}
		taken[name] = true
		headers = append(headers, header{column, name})
	}
	return headers, errors.Join(problems...)
}

func splitList(list string) (items []string) {
	for item := range strings.SplitSeq(list, ",") {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}

// unquote takes a name with or without SQL's double quotes.
func unquote(name string) string {
	name = strings.TrimSpace(name)
	if len(name) > 2 && name[0] == '"' && name[len(name)-1] == '"' {
		return strings.ReplaceAll(name[1:len(name)-1], `""`, `"`)
	}
	return name
}

const (
	maxConnectorBytes = 1 << 20
	routerClass       = "io.debezium.transforms.outbox.EventRouter"
	delegateOption    = "value.converter.delegate.converter.type"
	stringConverter   = "org.apache.kafka.connect.storage.StringConverter"
)

// plainConverters pass a value on unchanged.
var plainConverters = map[string][]string{
	"key.converter":    {"String"},
	"value.converter":  {"String", "ByteArray", "BinaryData", "ByteBuffer"},
	"header.converter": {"String", "SimpleHeader"},
}

// ReadConnector takes the router's settings from a connector's configuration,
// in the JSON of Kafka Connect's REST API, and names every setting that a
// trigger cannot match. The warnings are about what the file does not tell.
func ReadConnector(file io.Reader) (router Router, warnings []string, err error) {
	settings, err := readSettings(file)
	if err != nil {
		return router, nil, err
	}
	var problems []error
	prefix := ""
	for _, name := range splitList(settings["transforms"]) {
		if prefix == "" && settings["transforms."+name+".type"] == routerClass {
			prefix = "transforms." + name + "."
		} else {
			problems = append(problems, unmatched(fmt.Sprintf("the transform %q", name), "only one outbox event router can be matched"))
		}
	}
	if prefix == "" {
		return router, nil, errors.New("none of the connector's transforms has the type " + routerClass)
	}

	router = DefaultRouter()
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		var obstacle string
		if option, ok := strings.CutPrefix(name, prefix); ok {
			obstacle = router.setRouterOption(option, settings[name])
		} else {
			obstacle = router.setConnectorOption(name, settings[name])
		}
		if obstacle != "" {
			name, _, _ = strings.Cut(name, ".with.salt.") // a mask's name ends in its secret
			problems = append(problems, unmatched(name, obstacle))
		}
	}
	for _, name := range []string{"key.converter", "value.converter"} {
		if settings[name] == "" {
			warnings = append(warnings, "the connector takes "+name+" from its worker; the bytes match only if that is "+stringConverter)
		}
	}
	return router, warnings, errors.Join(problems...)
}

// readSettings leaves out empty settings. Its errors quote nothing of the file, which holds a password.
func readSettings(file io.Reader) (map[string]string, error) {
	text, err := io.ReadAll(io.LimitReader(file, maxConnectorBytes+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxConnectorBytes {
		return nil, errors.New("the file is over 1 MiB, too long for a connector's configuration")
	}
	var object map[string]any
	if json.Unmarshal(bytes.TrimPrefix(text, []byte("\uFEFF")), &object) != nil {
		return nil, errors.New("the file is not a JSON object; save what Kafka Connect answers at /connectors/NAME/config")
	}
	if config, ok := object["config"].(map[string]any); ok {
		object = config
	}
	settings := map[string]string{}
	for name, value := range object {
		if text := strings.TrimSpace(fmt.Sprint(value)); value != nil && text != "" {
			settings[name] = text
		}
	}
	return settings, nil
}

// setRouterOption returns why the option cannot be matched, or "".
func (r *Router) setRouterOption(option, value string) string {
	switch option {
	case "table.field.event.id":
		r.IDColumn = value
	case "table.field.event.key":
		r.KeyColumn = value
	case "table.field.event.payload":
		r.PayloadColumn = value
	case "route.by.field":
		r.RouteColumn = value
	case "route.topic.replacement":
		r.Topic = value
	case "table.fields.additional.placement":
		r.Headers = []string{value}
	case "route.tombstone.on.empty.payload":
		r.TombstoneOnEmpty = strings.EqualFold(value, "true")
		if !r.TombstoneOnEmpty && !strings.EqualFold(value, "false") {
			return "it is neither true nor false; write the value in place of any placeholder"
		}
	case "route.topic.regex":
		if value != "(?<routedByValue>.*)" && value != "(.*)" {
			return "the topic can take only the column's whole value"
		}
	case "table.expand.json.payload":
		if !strings.EqualFold(value, "false") {
			return "the relay sends the payload as it is stored"
		}
	case "table.field.event.timestamp":
		return "the trigger sets no timestamp; have writers enqueue with the property timestamp"
	case "type", "predicate", "negate", "table.op.invalid.behavior", "table.field.event.type",
		"table.field.additional.missing", "table.fields.additional.error.on.missing", "table.field.event.schema.version",
		"table.json.payload.null.behavior", "table.json.payload.empty.array.behavior":
		// These change no record, or only together with something that is refused.
	default:
		return "the trigger has nothing like it"
	}
	return ""
}

// setConnectorOption returns why the option cannot be matched, or "". Most
// options concern the connection, and change no record.
func (r *Router) setConnectorOption(option, value string) string {
	// Kafka Connect also takes a class's simple name, with or without its suffix.
	class := value[strings.LastIndex(value, ".")+1:]
	switch plain, isConverter := plainConverters[option]; {
	case isConverter:
		if !slices.Contains(plain, strings.TrimSuffix(class, "Converter")) {
			return class + " rewrites the bytes; see docs/debezium.md"
		}
	case option == delegateOption && class != "StringConverter":
		r.Delegate = class
	case option == "publication.name":
		r.Publication = value
	case option == "column.include.list":
		r.columns.include = value
	case option == "column.exclude.list":
		r.columns.exclude = value
	case option == "table.include.list":
		r.tables.include = value
	case option == "table.exclude.list":
		r.tables.exclude = value
	case option == "schema.include.list":
		r.schemas.include = value
	case option == "schema.exclude.list":
		r.schemas.exclude = value
	case option == "skipped.operations" && slices.Contains(splitList(strings.ToLower(value)), "c"):
		return "the trigger copies every insert"
	case option == "post.processors", option == "producer.override.interceptor.classes",
		option == "producer.override.key.serializer", option == "producer.override.value.serializer":
		return "it can rewrite records"
	case option == "binary.handling.mode":
		r.Bytea = value
	case strings.Contains(option, ".converter.") && strings.HasSuffix(option, ".encoding"):
		if !strings.EqualFold(strings.ReplaceAll(value, "-", ""), "UTF8") {
			return "the relay sends text as UTF-8"
		}
	case option == "converters", strings.HasPrefix(option, "column.mask."), strings.HasPrefix(option, "column.truncate."):
		return "the trigger copies columns unchanged"
	case option == "producer.override.partitioner.class",
		option == "producer.override.partitioner.ignore.keys" && !strings.EqualFold(value, "false"):
		return "the relay partitions as the Java client does by default"
	}
	return ""
}
