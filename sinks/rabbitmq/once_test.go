package rabbitmq_test

import (
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
	"github.com/outboxrelay/outbox-relay/sinks/rabbitmq"
)

func TestAtMostOnceMessagesAreNotRepeatedAfterAChannelError(t *testing.T) {
	t.Parallel()
	v := newVhost(t)
	v.queue("good", nil)
	url := v.user(v.name, "secret", "^outbox$")
	api(t, http.MethodPut, "topic-permissions/"+v.name+"/"+v.name, `{"exchange":"outbox","write":"^good$","read":"^$"}`)
	batch := slices.Concat(messages(200, "good"), messages(1, "bad"), messages(50, "good"))
	for i := range batch {
		batch[i].AtMostOnce = true
	}

	results := publish(newSink(t, rabbitmq.Config{}, url), batch)
	require.NotEqual(t, sinks.Confirmed, results[200].Outcome)
	arrived := v.drainIDs("good")
	require.NotEmpty(t, arrived)
	slices.Sort(arrived)
	require.Len(t, slices.Compact(slices.Clone(arrived)), len(arrived))
}
