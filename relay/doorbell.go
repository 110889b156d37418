package relay

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/metrics"
	"github.com/outboxrelay/outbox-relay/internal/store"
)

const (
	listenTimeout   = 15 * time.Second
	relistenWait    = time.Second
	cannotListenFor = 5 * time.Minute
	longestPing     = 5 * time.Second
)

// doorbell wakes a sleeping relay when a writer commits.
//
// Every insert tries a shared lock and notifies only if that fails. So writers
// notify while some relay holds the lock exclusively, and a relay cannot get
// it while a writer that stayed silent is still open. A relay that has seen the
// lock in a relay's hands, and then finds no work, can sleep without missing any.
type doorbell struct {
	relay   *Relay
	address store.Address

	arm       signal // the dispatcher would like to sleep
	listening atomic.Bool
	armed     atomic.Bool // writers notify
}

func newDoorbell(r *Relay, address store.Address) *doorbell {
	return &doorbell{relay: r, address: address, arm: newSignal()}
}

func (b *doorbell) run(ctx context.Context) {
	r, refused := b.relay, false
	for {
		err := b.listen(ctx)
		wait := relistenWait
		switch {
		case ctx.Err() != nil:
		case errors.Is(err, store.ErrCannotListen):
			if !refused {
				r.log.Info("polling only", "interval", r.config.PollInterval, "reason", err)
			}
			refused, wait = true, cannotListenFor
		case r.health.mayLog(partListener):
			r.log.Warn("polling until the listening connection is back", "error", err)
		}
		if !sleep(ctx, wait) {
			return
		}
	}
}

func (b *doorbell) listen(ctx context.Context) error {
	limit := b.relay.config.ClaimTimeout
	connecting, cancel := context.WithTimeout(ctx, listenTimeout)
	listener, err := b.relay.store.Listen(connecting, b.address, limit)
	cancel()
	if err != nil {
		return err
	}
	s := &bellSession{doorbell: b, listener: listener, ping: min(limit/4, longestPing)}
	b.setListening(true)
	defer func() {
		b.setListening(false)
		leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		_ = s.release(leaving) // closing lets go as well, only without telling the others
		listener.Close(leaving)
	}()
	for ctx.Err() == nil {
		if err := s.turn(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (b *doorbell) setListening(on bool) {
	b.armed.Store(false)
	b.listening.Store(on)
	metrics.Set(b.relay.metrics.Listening, on)
	b.relay.wake.raise()
}

// bellSession is the doorbell's state on one connection.
type bellSession struct {
	*doorbell
	listener *store.Listener
	ping     time.Duration
	holding  bool
	pinged   time.Time
}

// turn waits for a notification, a wish to sleep or the time for a ping, and
// deals with it.
func (s *bellSession) turn(ctx context.Context) error {
	heard, wantsSleep, err := s.wait(ctx)
	if err != nil || ctx.Err() != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*s.ping)
	defer cancel()

	if heard.Ring || (heard.Release && !s.holding && s.armed.Load()) {
		s.armed.Store(false)
		s.relay.wake.raise()
		err = s.release(ctx)
	} else if wantsSleep && !s.holding {
		err = s.tryLock(ctx)
	}
	if err == nil && time.Since(s.pinged) >= s.ping {
		s.pinged = time.Now()
		err = s.listener.Ping(ctx)
	}
	return err
}

func (s *bellSession) wait(ctx context.Context) (heard store.Heard, wantsSleep bool, err error) {
	ctx, cancel := context.WithDeadline(ctx, s.pinged.Add(s.ping))
	wished := make(chan bool)
	go func() {
		select {
		case <-s.arm:
			cancel()
			wished <- true
		case <-ctx.Done():
			wished <- false
		}
	}()
	heard, err = s.listener.Wait(ctx)
	cancel()
	return heard, <-wished, err
}

func (s *bellSession) tryLock(ctx context.Context) error {
	holder, err := s.listener.Arm(ctx)
	if err != nil {
		return err
	}
	s.holding = holder == store.HeldByMe
	armed := holder != store.HeldByWriter
	// After any change the dispatcher must look once more.
	if s.armed.Swap(armed) != armed || s.holding {
		s.relay.wake.raise()
	}
	return nil
}

func (s *bellSession) release(ctx context.Context) error {
	if !s.holding {
		return nil
	}
	s.holding = false
	return s.listener.Disarm(ctx)
}
