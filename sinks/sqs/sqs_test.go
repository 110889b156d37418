package sqs

import (
	"bytes"
	"cmp"
	"crypto/md5"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/aws/smithy-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/sqstest"
	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/sinktest"
)

func TestDeduplicationDropsCopiesButNotReplays(t *testing.T) {
	q := sqstest.NewQueue(t, ".fifo")
	s := open(t, testenv.SharedMoto(t).URL(), q.URL)
	m := message("orders.created")
	m.Key, m.HasKey = "order-7", true
	for _, replay := range []string{"", "", "1", "1", "2"} {
		if replay != "" {
			m.Headers = []sinks.Header{{Name: sinks.HeaderReplay, Value: replay}}
		}
		require.Equal(t, []string{"confirmed"}, publish(t, s, m))
	}
	arrived, err := q.Drain(t.Context())
	require.NoError(t, err)
	require.Len(t, arrived, 3)
	for i, suffix := range []string{"", "-replay-1", "-replay-2"} {
		assert.Equal(t, []string{m.ID, "orders.created"}, []string{arrived[i].ID, arrived[i].Topic})
		assert.Equal(t, m.ID+suffix, q.Raw[i].Attributes["MessageDeduplicationId"])
		assert.Equal(t, "order-7", q.Raw[i].Attributes["MessageGroupId"])
	}
}

func TestNoHeaderIsDropped(t *testing.T) {
	q := sqstest.NewQueue(t, "")
	m := message(q.Name)
	for _, name := range []string{"AWS.x", "a..b", ".a", "with space", "ключ", strings.Repeat("n", 257)} {
		m.Headers = append(m.Headers, sinks.Header{Name: name, Value: "v"})
	}
	for i := range 20 {
		m.Headers = append(m.Headers, sinks.Header{Name: fmt.Sprint("h", i), Value: "v"})
	}
	m.Headers = append(m.Headers, sinks.Header{Name: "odd", Value: "\x01\uffff"}, sinks.Header{Name: "traceparent", Value: "00-1"})
	exactlyTen := message(q.Name)
	exactlyTen.Headers = m.Headers[6:15]
	require.Equal(t, []string{"confirmed", "confirmed"}, publish(t, open(t, testenv.SharedMoto(t).URL(), ""), m, exactlyTen))

	arrived, err := q.Drain(t.Context())
	require.NoError(t, err)
	require.Len(t, arrived, 2)
	assert.ElementsMatch(t, m.Headers, arrived[0].Headers)
	assert.Len(t, q.Raw[0].MessageAttributes, 10)
	assert.Contains(t, q.Raw[0].MessageAttributes, "traceparent")
	assert.Contains(t, *q.Raw[0].MessageAttributes["outbox-headers"].StringValue, `"\u0001\uffff"`)
	assert.Len(t, q.Raw[1].MessageAttributes, 10)
	assert.NotContains(t, q.Raw[1].MessageAttributes, "outbox-headers")
}

func TestInspect(t *testing.T) {
	url, fifo, standard := testenv.SharedMoto(t).URL(), sqstest.NewQueue(t, ".fifo"), sqstest.NewQueue(t, "")
	s := open(t, url, "")
	for topic, want := range map[string]string{
		fifo.Name: `^ok queue: .*FIFO, messages of up to \d+ bytes`, standard.Name: `^warning queue: .*no order`,
		"absent": `^failure queue: .*Create the queue`, "orders.created": `^failure queue: .*RELAY_SQS_QUEUE`,
	} {
		sinktest.Finds(t, s, []sinks.Route{{Topic: topic}, {Topic: topic}}, `^ok login`, want)
	}
	sinktest.Finds(t, open(t, url, fifo.Name), []sinks.Route{{Topic: "orders.created"}}, `^ok login`, `^ok queue`)
}

func TestOnlyAMissingTopicCostsAnAttempt(t *testing.T) {
	url := testenv.SharedMoto(t).URL()
	assert.Equal(t, []string{"refused", "refused"}, publish(t, open(t, url, ""), message("absent"), message("not.a.name")))
	s := open(t, url, "absent")
	assert.Error(t, s.Ready(t.Context()))
	assert.Equal(t, []string{"unknown"}, publish(t, s, message("t")))
}

// scripted stands in for the answers that moto never gives. A body of
// "entry:CODE" fails that entry, and "request:CODE" the whole request.
func scripted(t *testing.T) (s *Sink, sends *atomic.Int32) {
	sends = new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var request struct {
			Entries []struct{ Id, MessageBody string }
		}
		assert.NoError(t, json.NewDecoder(r.Body).Decode(&request))
		if len(request.Entries) == 0 {
			_, _ = fmt.Fprint(w, `{"QueueUrl": "http://127.0.0.1/1/q"}`)
			return
		}
		sends.Add(1)
		assert.LessOrEqual(t, len(request.Entries), 10)
		answer, size := map[string][]map[string]any{}, 0
		for _, e := range request.Entries {
			size += len(e.MessageBody)
			switch scope, code, _ := strings.Cut(e.MessageBody, ":"); scope {
			case "request":
				w.WriteHeader(cmp.Or(map[string]int{"InternalError": 500, "NeverSeen403": 403, "NeverSeen413": 413, "NeverSeen429": 429, "NeverSeen503": 503}[code], 400))
				_, _ = fmt.Fprintf(w, `{"__type": "com.amazonaws.sqs#%s"}`, code)
				return
			case "entry":
				answer["Failed"] = append(answer["Failed"], map[string]any{"Id": e.Id, "Code": code, "SenderFault": code != "InternalError"})
			case "silence":
			default:
				answer["Successful"] = append(answer["Successful"],
					map[string]any{"Id": e.Id, "MessageId": e.Id, "MD5OfMessageBody": fmt.Sprintf("%x", md5.Sum([]byte(e.MessageBody)))})
			}
		}
		assert.LessOrEqual(t, size, 1<<20)
		assert.NoError(t, json.NewEncoder(w).Encode(answer))
	}))
	t.Cleanup(server.Close)
	return open(t, server.URL, ""), sends
}

func TestAnswersBecomeOutcomes(t *testing.T) {
	for body, want := range map[string]struct {
		bad, others string
		sends       int32
	}{
		"entry:InternalError":           {"pushed_back", "confirmed", 1},
		"entry:InvalidParameterValue":   {"refused", "confirmed", 1},
		"entry:InvalidMessageContents":  {"invalid", "confirmed", 1},
		"silence":                       {"unknown", "confirmed", 1},
		"request:InvalidParameterValue": {"refused", "confirmed", 4},
		"request:RequestThrottled":      {"pushed_back", "pushed_back", 1},
		"request:AccessDeniedException": {"refused", "refused", 1},
		"request:KmsDisabled":           {"refused", "refused", 1},
		"request:InvalidClientTokenId":  {"unknown", "unknown", 1},
		"request:InternalError":         {"unknown", "unknown", 1}, // the SDK does not retry

		"entry:KMS.DisabledException":        {"refused", "confirmed", 1},
		"entry:RequestThrottled":             {"pushed_back", "confirmed", 1},
		"entry:NeverSeen":                    {"refused", "confirmed", 1},
		"request:BatchRequestTooLong":        {"refused", "confirmed", 4},
		"request:InvalidAttributeName":       {"refused", "confirmed", 4},
		"request:InvalidAttributeValue":      {"refused", "confirmed", 4},
		"request:InvalidMessageContents":     {"invalid", "confirmed", 4},
		"request:MissingParameter":           {"refused", "confirmed", 4},
		"request:UnsupportedOperation":       {"refused", "confirmed", 4},
		"request:NeverSeen":                  {"refused", "confirmed", 4},
		"request:NeverSeen413":               {"refused", "confirmed", 4},
		"request:QueueDoesNotExist":          {"refused", "refused", 1},
		"request:InvalidAddress":             {"refused", "refused", 1},
		"request:KmsAccessDenied":            {"refused", "refused", 1},
		"request:KmsInvalidKeyUsage":         {"refused", "refused", 1},
		"request:KmsInvalidState":            {"refused", "refused", 1},
		"request:KmsNotFound":                {"refused", "refused", 1},
		"request:KmsOptInRequired":           {"refused", "refused", 1},
		"request:KmsThrottled":               {"pushed_back", "pushed_back", 1},
		"request:OverLimit":                  {"pushed_back", "pushed_back", 1},
		"request:ThrottlingException":        {"pushed_back", "pushed_back", 1},
		"request:NeverSeen429":               {"pushed_back", "pushed_back", 1},
		"request:ExpiredToken":               {"unknown", "unknown", 1},
		"request:IncompleteSignature":        {"unknown", "unknown", 1},
		"request:InvalidSecurity":            {"unknown", "unknown", 1},
		"request:MissingAuthenticationToken": {"unknown", "unknown", 1},
		"request:RequestExpired":             {"unknown", "unknown", 1},
		"request:NeverSeen403":               {"unknown", "unknown", 1},
		"request:NeverSeen503":               {"unknown", "unknown", 1},
	} {
		s, sends := scripted(t)
		bad := message("q")
		bad.Body = []byte(body)
		assert.Equal(t, []string{want.others, want.bad, want.others}, publish(t, s, message("q"), bad, message("q")), body)
		assert.Equal(t, want.sends, sends.Load(), body)
	}
}

func TestWhatMayBeTheQueuesTroubleCostsNoAttempt(t *testing.T) {
	for _, c := range []struct{ queue, body, want string }{
		{"", "request:NeverSeen", "pushed_back"},
		{"", "entry:NeverSeen", "pushed_back"},
		{"q", "entry:KMS.DisabledException", "unknown"},
		{"q", "entry:AccessDenied", "unknown"},
	} {
		s, _ := scripted(t)
		s.queue = c.queue
		m := message("q")
		m.Body = []byte(c.body)
		assert.Equal(t, []string{c.want, c.want}, publish(t, s, m, m), c)
	}
}

func TestARoleThatCannotBeAssumedCostsNoAttempt(t *testing.T) {
	s, _ := scripted(t)
	sts := &smithy.OperationError{ServiceID: "STS", Err: &smithy.GenericAPIError{Code: "AccessDenied"}}
	err := &smithy.OperationError{ServiceID: "SQS", Err: fmt.Errorf("get identity: %w", sts)}
	assert.Equal(t, sinks.Unknown, s.requestFailure("q", err).Outcome)
}

func TestRequestsAreFullButWithinTheLimits(t *testing.T) {
	const id = len("id") + len("String") + 36
	for _, c := range []struct {
		count, size int
		want        string
		sends       int32
	}{
		{25, 1, "confirmed", 3}, {4, 1<<19 - id, "confirmed", 2}, {2, 1<<19 - id + 1, "confirmed", 2},
		{1, 1<<20 - id, "confirmed", 1}, {1, 1<<20 - id + 1, "invalid", 0},
	} {
		s, sends := scripted(t)
		m := message("q")
		m.Body = bytes.Repeat([]byte("x"), c.size)
		assert.Equal(t, slices.Repeat([]string{c.want}, c.count), publish(t, s, slices.Repeat([]sinks.Message{m}, c.count)...))
		assert.Equal(t, c.sends, sends.Load(), c)
	}
}
