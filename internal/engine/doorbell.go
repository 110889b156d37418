package engine

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/pgschema"
	"github.com/outboxrelay/outbox-relay/internal/wait"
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
	db      listenDatabase
	schema  string
	address outboxdb.Address
	limit   time.Duration // how long the server lets a silent relay keep the lock
	monitor *monitor

	wake      signal // to the dispatcher: there may be work
	arm       signal // from the dispatcher: it would like to sleep
	listening atomic.Bool
	armed     atomic.Bool // writers notify
}

func (b *doorbell) run(ctx context.Context, pollInterval time.Duration) {
	refused := false
	for {
		err := b.listen(ctx)
		rest := relistenWait
		switch {
		case ctx.Err() != nil:
		case errors.Is(err, outboxdb.ErrCannotListen):
			if !refused {
				b.monitor.log.Info("polling only", "interval", pollInterval, "reason", err)
			}
			refused, rest = true, cannotListenFor
		case b.monitor.mayLog(partListener):
			b.monitor.log.Warn("polling until the listening connection is back", "error", err)
		}
		if wait.For(ctx, rest) != nil {
			return
		}
	}
}

func (b *doorbell) listen(ctx context.Context) error {
	connecting, cancel := context.WithTimeout(ctx, listenTimeout)
	listener, err := b.db.Listen(connecting, b.address, b.limit)
	cancel()
	if err != nil {
		return err
	}
	s := &bellConnection{doorbell: b, listener: listener, ping: min(b.limit/4, longestPing)}
	b.setListening(true)
	defer func() {
		b.setListening(false)
		leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		_ = s.release(leaving) // closing lets go as well, only without telling the others
		listener.Close()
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
	b.wake.raise()
}

// bellConnection is the doorbell's state on one connection.
type bellConnection struct {
	*doorbell
	listener *outboxdb.Listener
	ping     time.Duration
	holding  bool
	pinged   time.Time
}

// turn waits for a notification, a wish to sleep or the time for a ping, and
// deals with it.
func (s *bellConnection) turn(ctx context.Context) error {
	heard, wantsSleep, err := s.wait(ctx)
	if err != nil || ctx.Err() != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*s.ping)
	defer cancel()

	if heard.Ring || (heard.Release && !s.holding && s.armed.Load()) {
		s.armed.Store(false)
		s.wake.raise()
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

func (s *bellConnection) wait(ctx context.Context) (heard outboxdb.Heard, wantsSleep bool, err error) {
	ctx, cancel := context.WithDeadline(ctx, s.pinged.Add(s.ping))
	defer cancel()
	all, wantsSleep, err := s.listener.Wait(ctx, s.arm)
	return all[pgschema.Channel(s.schema)], wantsSleep, err
}

func (s *bellConnection) tryLock(ctx context.Context) error {
	holder, err := s.listener.Arm(ctx, s.schema)
	if err != nil {
		return err
	}
	s.holding = holder == outboxdb.HeldByMe
	armed := holder != outboxdb.HeldByWriter
	// After any change the dispatcher must look once more.
	if s.armed.Swap(armed) != armed || s.holding {
		s.wake.raise()
	}
	return nil
}

func (s *bellConnection) release(ctx context.Context) error {
	if !s.holding {
		return nil
	}
	s.holding = false
	return s.listener.Disarm(ctx, s.schema)
}
