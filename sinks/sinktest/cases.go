package sinktest

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/sinks"
)

func testBodies(s *session) {
	everyByte := make([]byte, 256)
	for i := range everyByte {
		everyByte[i] = byte(i)
	}
	bodies := [][]byte{
		nil,
		{},
		{0, 0, 0},
		[]byte("\xff\xfe not UTF-8 \xc3"),
		[]byte(`{"b":1, "a":2, "a":"\u0000 \\ <&>", "n":12345678901234567890}`),
		[]byte("naïve 注文 🙂 \ufffd \u2028\r\n\x1b[2J"),
		bytes.Repeat(everyByte, 600), // more than one AMQP frame
	}
	batch := s.messages(len(bodies))
	for i := range batch {
		batch[i].Body = bodies[i]
	}
	s.deliver(batch)
}

func testMetadata(s *session) {
	batch := s.messages(5)
	batch[0].Type, batch[0].ContentType = "order.created", "application/json; charset=utf-8"
	batch[0].Headers = []sinks.Header{
		{Name: "traceparent", Value: "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"},
		{Name: "Mixed-Case", Value: "naïve \"注文\"\n"},
		{Name: "empty", Value: ""},
		{Name: sinks.HeaderSeq, Value: "9007199254740993"},
	}
	if s.harness.SingleLineHeaders {
		batch[0].Headers[1].Value = `naïve "注文"`
	}
	batch[1].Key = ""
	batch[2].Key, batch[2].HasKey = "", false
	batch[3].Key, batch[3].HasKey, batch[3].Headers = "", false, nil
	batch[4].Key = "клиент 7/🙂"
	s.deliver(batch)
}

func testHeaderID(s *session) {
	batch := s.messages(1)
	m := &batch[0]
	m.Headers = []sinks.Header{{Name: sinks.HeaderID, Value: "the writer's"}}
	s.requireAll(sinks.Confirmed, s.publish(patience, batch))
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	for len(s.order) == 0 && ctx.Err() == nil {
		s.receive(ctx)
	}
	require.Equal(s.t, []string{m.ID}, s.order)
	if s.harness.KeepsHeaderID {
		s.requireArrived(batch)
	}
}

func testEmptyBatch(s *session) {
	require.NoError(s.t, s.ready(patience))
	require.Empty(s.t, s.publish(patience, nil))
}

func testConcurrentCalls(s *session) {
	require.NoError(s.t, s.ready(patience))
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	calls, size := 8, 40
	if s.harness.Slow {
		calls, size = 4, 12
	}
	all := s.messages(3 * calls * size)
	for round := range slices.Chunk(all, calls*size) {
		var waits []func() []sinks.Result
		for batch := range slices.Chunk(round, size) {
			waits = append(waits, s.start(ctx, batch))
		}
		for _, wait := range waits {
			s.requireAll(sinks.Confirmed, wait())
		}
	}
	s.requireArrived(all)
}

// testOrder sends one key's messages as fast as the sink's contract allows.
func testOrder(s *session) {
	batch, perCall := s.messages(30), 1
	p, ok := s.Sink.(sinks.Pipeliner)
	pipelines := ok && p.PipelinesKeys()
	if pipelines {
		batch, perCall = s.messages(600), 200
	}
	var ids []string
	for i := range batch {
		batch[i].Key = "hot"
		ids = append(ids, batch[i].ID)
	}
	for call := range slices.Chunk(batch, perCall) {
		s.deliver(call)
	}
	require.Equal(s.t, ids, s.order)

	if pipelines {
		for _, spoil := range s.harness.Invalid {
			testNothingOvertakes(s, spoil)
		}
	}
}

func testNothingOvertakes(s *session, spoil func(*sinks.Message)) {
	batch := s.messages(4)
	key := batch[0].Key
	for i := range batch {
		batch[i].Key = key
	}
	spoil(&batch[1])
	if batch[1].Topic != s.Topic || batch[1].Key != key {
		return // it is no longer in line with the others
	}
	results := s.publish(patience, batch[:3])
	s.requireAll(sinks.Confirmed, results[:1])
	s.requireAll(sinks.Invalid, results[1:2])
	require.NotEqual(s.t, sinks.Confirmed, results[2].Outcome)
	s.deliver(batch[3:]) // whatever was sent before this has arrived too
	require.Empty(s.t, s.copies[batch[2].ID], "a message overtook the failed one before it")
}

func testOneBadMessage(s *session, spoil func(*sinks.Message), want sinks.Outcome) {
	require.NoError(s.t, s.ready(patience))
	batch := s.messages(101)
	spoil(&batch[50])
	results := s.publish(patience, batch)
	s.requireAll(want, results[50:51])
	s.requireAll(sinks.Confirmed, slices.Concat(results[:50], results[51:]))
	s.requireArrived(slices.Concat(batch[:50], batch[51:]))

	s.requireAll(want, s.publish(patience, batch[50:51]))
	s.deliver(s.messages(1))
	require.Zero(s.t, len(s.copies[batch[50].ID]), "the bad message arrived")
}

func testNoRoute(s *session) {
	batch := s.messages(3)
	for i := range batch {
		batch[i].Topic = s.RefusedTopic
	}
	results := s.publish(patience, batch)
	s.requireAll(sinks.Refused, results)
	for _, r := range results {
		require.ErrorIs(s.t, r.Err, sinks.ErrNoRoute)
	}
}

func testIndexes(s *session) {
	require.NoError(s.t, s.ready(patience))
	batch := s.messages(60)
	want := slices.Repeat([]sinks.Outcome{sinks.Confirmed}, len(batch))
	if s.harness.Refuses {
		for _, i := range []int{0, 7, 8, 31, 59} {
			batch[i].Topic, want[i] = s.RefusedTopic, sinks.Refused
		}
	}
	for n, name := range slices.Sorted(maps.Keys(s.harness.Invalid)) {
		if i := 10 + 2*n; i < 30 {
			s.harness.Invalid[name](&batch[i])
			want[i] = sinks.Invalid
		}
	}
	var good []sinks.Message
	for i, r := range s.publish(patience, batch) {
		require.Equal(s.t, want[i].String(), r.Outcome.String(), "message %d: %v", i, r.Err)
		if r.Outcome == sinks.Confirmed {
			good = append(good, batch[i])
		}
	}
	s.requireArrived(good)
}

func testCancelled(s *session) {
	s.deliver(s.messages(1))
	ctx, cancel := context.WithCancel(s.t.Context())
	cancel()
	batch := s.messages(10)
	results := s.start(ctx, batch)()
	s.requireAll(sinks.Unknown, results)
	s.redeliver(batch, results)
}

func testClosed(s *session) {
	s.deliver(s.messages(1))
	require.NoError(s.t, s.call("Close", s.Sink.Close))
	require.Error(s.t, s.ready(patience))
	s.requireAll(sinks.Unknown, s.publish(patience, s.messages(3)))
	require.NoError(s.t, s.call("Close", s.Sink.Close))
}

// bulky returns more bytes than socket buffers hold, so that writes get stuck.
func (s *session) bulky() []sinks.Message {
	batch := s.messages(100)
	body := bytes.Repeat([]byte("0123456789"), 10_000)
	for i := range batch {
		batch[i].Body = body
	}
	return batch
}

func testFrozenLink(s *session) {
	for _, batch := range [][]sinks.Message{s.messages(10), s.bulky()} {
		s.deliver(s.messages(1))
		s.Link.Freeze()
		results := s.publish(briefly, batch)
		s.Link.Thaw()
		s.requireAll(sinks.Unknown, results)
		s.redeliver(batch, results)
	}
}

func testFrozenDial(s *session) {
	s.Link.Freeze()
	err := s.ready(briefly)
	batch := s.messages(10)
	results := s.publish(briefly, batch)
	s.Link.Thaw()
	require.Error(s.t, err)
	s.requireAll(sinks.Unknown, results)
	s.redeliver(batch, results)
}

// testCutLink cuts with the whole batch in flight. A sink may reconnect within
// the call, so Confirmed is allowed, as long as it is true.
func testCutLink(s *session) {
	s.deliver(s.messages(1))
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	batch := s.messages(100)
	s.Link.Freeze()
	wait := s.start(ctx, batch)
	time.Sleep(briefly / 2)
	s.Link.Cut()
	s.Link.Thaw()
	s.redeliver(batch, wait())
}

func testCloseFrozen(s *session) {
	s.deliver(s.messages(1))
	s.Link.Freeze()
	defer s.Link.Thaw()
	wait := s.start(s.t.Context(), s.bulky())
	time.Sleep(briefly / 2)
	_ = s.call("Close", s.Sink.Close) // it may report the unclean end
	s.requireAll(sinks.Unknown, wait())
}

// Outboxes that share a sink know nothing of each other's keys and ids.
func testSharedKeysAndIDs(s *session) {
	require.NoError(s.t, s.ready(patience))
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	original := s.messages(5)
	all := slices.Clone(original)
	waits := map[sinks.Outcome][]func() []sinks.Result{}
	for range 3 {
		sameKeys, refused := s.messages(len(original)), slices.Clone(original)
		for i := range original {
			sameKeys[i].Key, refused[i].Topic = original[i].Key, s.RefusedTopic
		}
		all = append(all, sameKeys...)
		waits[sinks.Confirmed] = append(waits[sinks.Confirmed], s.start(ctx, sameKeys), s.start(ctx, original))
		if s.harness.Refuses {
			waits[sinks.Refused] = append(waits[sinks.Refused], s.start(ctx, refused))
		}
	}
	for want, calls := range waits {
		for _, wait := range calls {
			s.requireAll(want, wait())
		}
	}
	s.requireArrived(all)
}
