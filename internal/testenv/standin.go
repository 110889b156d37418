package testenv

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/twmb/franz-go/pkg/kfake"
)

// standIn is kfake in the place of Apache Kafka. It runs inside this process,
// so it can be stopped and started but neither crashed nor frozen.
type standIn struct {
	*Workspace
	port    int
	configs map[string]string

	mu      sync.Mutex
	cluster *kfake.Cluster
}

func startStandIn(ctx context.Context, reason error, properties []string) (_ *Kafka, err error) {
	notice("%v", reason)
	s := &standIn{configs: map[string]string{}}
	for _, property := range properties {
		name, value, _ := strings.Cut(property, "=")
		s.configs[name] = value
	}
	if s.port, err = FreePort(); err != nil {
		return nil, err
	}
	if s.Workspace, err = NewWorkspace("kfake"); err != nil {
		return nil, err
	}
	if err := s.Start(ctx); err != nil {
		s.Close()
		return nil, err
	}
	return &Kafka{lifecycle: s}, nil
}

func (s *standIn) Addr() string { return loopback(s.port) }

func (s *standIn) Log() string { return "" }

func (s *standIn) Start(context.Context) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cluster == nil {
		s.cluster, err = kfake.NewCluster(kfake.Ports(s.port), kfake.DataDir(s.Dir()), kfake.BrokerConfigs(s.configs))
	}
	return err
}

func (s *standIn) Stop() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cluster != nil {
		s.cluster.Close()
		s.cluster = nil
	}
	return nil
}

func (s *standIn) Kill() error { return s.Stop() }

func (s *standIn) Freeze() error { return fmt.Errorf("freeze kfake: %w", errors.ErrUnsupported) }

func (s *standIn) Thaw() error { return nil }

func (s *standIn) Close() {
	_ = s.Stop()
	s.Workspace.Close()
}
