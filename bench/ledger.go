package main

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

// ledger checks what arrives against the workloads of one trial.
type ledger struct {
	mu        sync.Mutex
	accounts  []*account
	lastOfKey map[string]int
	fault     error
}

// account holds the arrivals of one workload.
type account struct {
	workload
	arrivals []time.Time
	arrived  int
}

func (l *ledger) expect(w workload) *account {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := &account{workload: w, arrivals: make([]time.Time, w.count)}
	l.accounts = append(l.accounts, a)
	return a
}

// resize expects only the first count messages of an account.
func (l *ledger) resize(a *account, count int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a.count = count
}

func (l *ledger) record(id, key string, body []byte) {
	now := time.Now()
	l.mu.Lock()
	defer l.mu.Unlock()
	if problem := l.enter(id, key, body, now); problem != "" && l.fault == nil {
		l.fault = fmt.Errorf("message %q %s", id, problem)
	}
}

func (l *ledger) enter(id, key string, body []byte, now time.Time) (problem string) {
	n, ours := numberOf(id)
	i := slices.IndexFunc(l.accounts, func(a *account) bool { return a.first <= n && n < a.end() })
	if !ours || i < 0 {
		return "arrived, but was never committed"
	}
	a := l.accounts[i]
	last, seen := l.lastOfKey[key]
	switch {
	case key != a.key(n) || !bytes.Equal(body, a.body(n)):
		return "arrived with another key or body"
	case !a.arrivals[n-a.first].IsZero():
		// The guarantees allow this, but the clock counts copies and would stop early.
		return "arrived twice"
	case seen && n < last:
		return "arrived after a later message of its key"
	}
	if l.lastOfKey == nil {
		l.lastOfKey = map[string]int{}
	}
	l.lastOfKey[key] = n
	a.arrivals[n-a.first] = now
	a.arrived++
	return ""
}

func (l *ledger) missing(accounts []*account) (missing int, fault error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if accounts == nil {
		accounts = l.accounts
	}
	for _, a := range accounts {
		missing += max(0, a.count-a.arrived)
	}
	return missing, l.fault
}

// await returns when the accounts are complete. With none, it waits for all.
func (l *ledger) await(ctx context.Context, accounts ...*account) error {
	for {
		missing, fault := l.missing(accounts)
		if missing == 0 || fault != nil {
			return fault
		}
		if wait.For(ctx, watchInterval) != nil {
			return fmt.Errorf("%d messages have not arrived: %w", missing, context.Cause(ctx))
		}
	}
}
