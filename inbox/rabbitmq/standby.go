package rabbitmq

import (
	"context"
	"errors"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/feed"
	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const standbyInterval = time.Second

// consumeAlone waits until the queue has no consumer, since two would reorder its keys.
// Only the broker knows when a frozen one has given its messages back, and a quorum
// queue ignores the exclusive flag. So it asks, and receivers take turns to subscribe.
func (s *subscription) consumeAlone(ctx context.Context, queue string) error {
	free := func() error {
		state, err := s.channel.QueueDeclarePassive(queue, false, false, false, false, nil)
		if err == nil && state.Consumers > 0 {
			return feed.ErrStandby
		}
		return err
	}
	for first := true; ; first = false {
		err := s.bounded(ctx, free)
		if err == nil {
			err = s.receiver.InTurn(ctx, func() error {
				return s.bounded(ctx, func() error {
					if err := free(); err != nil {
						return err
					}
					return s.consume(queue)
				})
			})
		}
		if !errors.Is(err, feed.ErrStandby) {
			return err
		}
		if s.note(err); first {
			s.log.Info("standing by, since another consumer is reading the queue")
		}
		if err := wait.For(ctx, standbyInterval); err != nil {
			return err
		}
	}
}
