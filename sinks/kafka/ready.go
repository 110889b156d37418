package kafka

import (
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// readyFor is how long Ready trusts the cluster's last answer.
const readyFor = 2 * time.Second

// Ready returns nil if a broker has answered in the last moments, or does now.
func (s *Sink) Ready(ctx context.Context) error {
	if s.closed.Err() != nil {
		return errClosed
	}
	if at := s.answered.Load(); at != nil && time.Since(*at) < readyFor {
		return nil
	}
	for {
		client, err := s.watchClient()
		if err != nil {
			return err
		}
		switch err := s.ping(ctx, client); {
		case err == nil:
			s.answered.Store(new(time.Now()))
			return nil
		case client.Context().Err() != nil && ctx.Err() == nil:
			// A failed call closed the client, so this error would hide the cluster's own.
		case errors.Is(ctx.Err(), context.Canceled):
			return err
		default:
			s.markLost()
			return err
		}
	}
}

func (s *Sink) watchClient() (*kgo.Client, error) {
	s.watchMu.Lock()
	defer s.watchMu.Unlock()
	if s.closed.Err() != nil {
		return nil, errClosed
	}
	var err error
	if s.watch == nil {
		s.watch, err = kgo.NewClient(s.options...)
	}
	return s.watch, err
}

// markLost makes the next Ready log in afresh, since an open connection
// outlives a revoked password or certificate.
func (s *Sink) markLost() {
	s.answered.Store(nil)
	s.watchMu.Lock()
	watch := s.watch
	s.watch = nil
	s.watchMu.Unlock()
	if watch != nil {
		watch.Close()
	}
}

// checkLogin reports whether some broker accepts a new connection.
func (s *Sink) checkLogin(ctx context.Context) error {
	client, err := kgo.NewClient(s.options...)
	if err != nil {
		return err
	}
	defer client.Close()
	return s.ping(ctx, client)
}

func (s *Sink) ping(ctx context.Context, client *kgo.Client) error {
	s.seeds.update(client)
	return s.fetchTopics(ctx, client, nil, nil)
}
