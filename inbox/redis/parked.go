package redis

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/gob"
	"errors"
	"fmt"
	"iter"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/outboxrelay/outbox-relay/inbox"
	"github.com/outboxrelay/outbox-relay/inbox/internal/retry"
)

// explanations are for the reasons to park that the script gives.
var explanations = map[string]error{
	retry.Crashed:  retry.ErrCrashed,
	retry.Conflict: errors.New("the message's id came before with a different body"),
	retry.TooOld:   errors.New("the message is older than the done marks that are kept, and may have run before"),
}

func errorText(err error) string { return fmt.Sprintf("%.8000s", err.Error()) }

// ErrNotParked means that no parked message has the given id.
var ErrNotParked = errors.New("redis: no such parked message")

// Parked is a message that was acknowledged to the broker but has had no effect.
type Parked struct {
	// ID is for Retry and Discard. It is not the message's id.
	ID string
	// Reason is failed, crashed, no_id, corrupt, conflict or too_old.
	Reason   string
	Error    string
	Attempts int
	ParkedAt time.Time
	Message  inbox.Message
}

// record is stored as gob, which unlike JSON keeps keys and headers that are not UTF-8.
type record struct {
	Parked
	Digest  string
	HasBody bool // gob reads an empty body as nil, which is a tombstone
}

// parkedKey is one hash without a TTL.
func (in *Inbox) parkedKey() string { return in.config.Prefix + "parked:" + in.config.Consumer }

func (in *Inbox) park(ctx context.Context, c claim, r *retry.Refusal, attempts int) error {
	m, id := c.message, rand.Text()
	if r.Reason != retry.NoID { // copies of a message share one entry
		id = inbox.IdempotencyKey(m.ID, fmt.Sprintf("%x", sha256.Sum256(m.Body)))[:32]
	}
	var encoded bytes.Buffer
	entry := record{Parked{id, r.Reason, errorText(r.Err), attempts, time.Now(), m}, c.digest, m.Body != nil}
	if err := gob.NewEncoder(&encoded).Encode(entry); err != nil {
		return err
	}
	err := in.retry.Persist(ctx, func() error {
		_, err := majority(ctx, in.servers, func(ctx context.Context, server goredis.UniversalClient) (int64, error) {
			return server.HSet(ctx, in.parkedKey(), id, encoded.Bytes()).Result()
		})
		return err
	})
	if err != nil {
		return err
	}
	in.metrics.Parked.Inc()
	if r.Reason == retry.Conflict {
		in.metrics.Conflicts.Inc()
	}
	in.log.Error("parked a message in Redis", "parked_id", id, "id", m.ID, "topic", m.Topic, "reason", r.Reason, "error", entry.Error)
	return nil
}

func decode(id, encoded string) (record, error) {
	var r record
	if err := gob.NewDecoder(bytes.NewBufferString(encoded)).Decode(&r); err != nil {
		return record{Parked: Parked{ID: id}}, fmt.Errorf("redis: read parked message %q: %w", id, err)
	}
	if r.HasBody && r.Message.Body == nil {
		r.Message.Body = []byte{}
	}
	return r, nil
}

// Parked lists the consumer's parked messages, in no order. With a Redlock, a
// server that was down can bring back one that was retried or discarded meanwhile.
func (in *Inbox) Parked(ctx context.Context) iter.Seq2[Parked, error] {
	return func(yield func(Parked, error) bool) {
		listed := map[string]bool{}
		var failures []error
		for _, server := range in.servers {
			scan := server.HScan(ctx, in.parkedKey(), 0, "", 16).Iterator()
			var pair []string // ids and records come in turn
			for text := range scan.Vals(ctx) {
				if pair = append(pair, text); len(pair) < 2 {
					continue
				}
				if r, err := decode(pair[0], pair[1]); !listed[pair[0]] && !yield(r.Parked, err) {
					return
				}
				listed[pair[0]], pair = true, pair[:0]
			}
			if err := scan.Err(); err != nil {
				failures = append(failures, err)
			}
		}
		if noMajority(len(failures), in.servers) {
			yield(Parked{}, fmt.Errorf("redis: list parked messages: %w", errors.Join(failures...)))
		}
	}
}

func (in *Inbox) unpark(ctx context.Context, id string) error {
	_, err := majority(ctx, in.servers, func(ctx context.Context, server goredis.UniversalClient) (int64, error) {
		return server.HDel(ctx, in.parkedKey(), id).Result()
	})
	return err
}

// load returns a parked message, and the claim that it runs under: one of its
// own if it has no id, or if another body has taken its id.
func (in *Inbox) load(ctx context.Context, id string) (record, claim, error) {
	copies, err := majority(ctx, in.servers, func(ctx context.Context, server goredis.UniversalClient) (string, error) {
		encoded, err := server.HGet(ctx, in.parkedKey(), id).Result()
		if errors.Is(err, goredis.Nil) {
			err = nil
		}
		return encoded, err
	})
	encoded := cmp.Or(copies...)
	if encoded == "" {
		return record{}, claim{}, cmp.Or(err, fmt.Errorf("%w: %q", ErrNotParked, id))
	}
	r, err := decode(id, encoded)
	c := claim{message: r.Message, digest: r.Digest, forced: true}
	if r.Reason == retry.NoID || r.Reason == retry.Conflict {
		c.message.ID = "parked-" + id
	}
	return r, c, err
}

// Retry runs the handler once, in this process, on a parked message, without
// checking its age or its body again. It removes the message if it has then had
// its effect, and otherwise says why not. It waits for a rival and for Redis
// until ctx ends.
func (in *Inbox) Retry(ctx context.Context, id string) error {
	r, c, err := in.load(ctx, id)
	if err != nil {
		return err
	}
	refused, err := in.attempt(ctx, c)
	switch {
	case err != nil:
		return err
	case refused == nil:
		return in.unpark(ctx, id)
	case refused.Reason == retry.Conflict: // another body has taken its id; parked as a conflict, the next Retry runs it
		err = in.park(ctx, c, refused, r.Attempts)
	}
	return errors.Join(fmt.Errorf("redis: the message stays parked: %w", refused.Err), err)
}

// Discard removes a parked message for good, and marks it done so that a later
// copy does not run. A corrupt message gets no mark, because a sound copy may
// follow, and neither does the id of a conflict. It waits for a handler that is
// running the message.
func (in *Inbox) Discard(ctx context.Context, id string) error {
	r, c, err := in.load(ctx, id)
	if err != nil {
		return err
	}
	if r.Reason != retry.Corrupt {
		_, leave, err := in.acquire(ctx, &c)
		if err != nil {
			return err
		}
		defer leave()
		if err := in.settle(ctx, "finish", c); err != nil {
			return err
		}
	}
	return in.unpark(ctx, id)
}
