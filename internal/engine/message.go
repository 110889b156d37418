package engine

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/rules"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// A fixed width, so that the times sort as text.
const timeFormat = "2006-01-02T15:04:05.000000Z"

// messageOf depends on the row alone, so every copy is the same.
func messageOf(row *rules.Row) (sinks.Message, error) {
	message := row.Message
	headers, err := writerHeaders(row.RawHeaders)
	if err != nil {
		return message, fmt.Errorf("headers are not a usable JSON object: %w", err)
	}
	if message.Properties, err = writerProperties(row.RawProperties); err != nil {
		return message, fmt.Errorf("properties are not a usable JSON object: %w", err)
	}
	// Every message has these three, so they share one string.
	digest := sha256.Sum256(row.Body)
	text := strconv.AppendInt(make([]byte, 0, 128), row.Seq, 10)
	seqEnd := len(text)
	text = row.CreatedAt.UTC().AppendFormat(text, timeFormat)
	timeEnd := len(text)
	all := string(hex.AppendEncode(text, digest[:]))
	headers = append(headers,
		sinks.Header{Name: sinks.HeaderSeq, Value: all[:seqEnd]},
		sinks.Header{Name: sinks.HeaderCreatedAt, Value: all[seqEnd:timeEnd]},
		sinks.Header{Name: sinks.HeaderSHA256, Value: all[timeEnd:]})
	if !row.DueAt.IsZero() {
		headers = append(headers, sinks.Header{Name: sinks.HeaderDueAt, Value: formatTime(sendableAt(row))})
	}
	if row.Replays > 0 {
		headers = append(headers, sinks.Header{Name: sinks.HeaderReplay, Value: strconv.Itoa(row.Replays)})
	}
	message.Headers = headers
	return message, nil
}

// sendableAt is never before the row was written. Inboxes count a message's age
// from it, and would park a new row with an old deliver_at.
func sendableAt(row *rules.Row) time.Time {
	if row.DueAt.After(row.CreatedAt) {
		return row.DueAt
	}
	return row.CreatedAt
}

func formatTime(t time.Time) string { return t.UTC().Format(timeFormat) }

// writerProperties leaves out nulls, which jsonb_build_object makes of what is unset.
func writerProperties(raw []byte) (map[string]json.RawMessage, error) {
	if raw == nil {
		return nil, nil
	}
	var values map[string]json.RawMessage
	err := json.Unmarshal(raw, &values)
	maps.DeleteFunc(values, func(_ string, value json.RawMessage) bool { return string(value) == "null" })
	return values, err
}

// writerHeaders passes strings as they are and other values as their JSON
// text. It leaves out nulls, and the names that belong to the relay.
func writerHeaders(raw []byte) ([]sinks.Header, error) {
	if raw == nil {
		return nil, nil
	}
	var values map[string]json.RawMessage
	if err := json.Unmarshal(raw, &values); err != nil {
		return nil, err
	}
	var headers []sinks.Header
	for _, name := range slices.Sorted(maps.Keys(values)) {
		value := string(values[name])
		if value == "null" || strings.HasPrefix(strings.ToLower(name), "outbox-") {
			continue
		}
		if value[0] == '"' {
			if err := json.Unmarshal(values[name], &value); err != nil {
				return nil, err
			}
		}
		headers = append(headers, sinks.Header{Name: name, Value: value})
	}
	return headers, nil
}
