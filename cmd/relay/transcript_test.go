package main

import (
	"context"
	"errors"
	"log/slog"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/relay"
	"github.com/outboxrelay/outbox-relay/sinks"
)

// TestTranscripts runs the real binary on a real database. A script also has:
//
//	exits N ARGS...    run relay, and expect that exit status
//	sql SQL [VAR]      run SQL or a .sql file, on the database at VAR if given
//	await SQL VALUE    wait until a query gives the value
//	same FILE          compare standard output with a file, apart from today's times
//	serve              run the engine, on a broker that the next two control
//	refuse [TOPIC...]  refuse these topics, and no others
//	arrived KEY BODY...  expect just these bodies of the key, in this order
func TestTranscripts(t *testing.T) {
	server, binary := testenv.SharedPostgres(t), testenv.RelayBinary(t)
	testscript.Run(t, testscript.Params{
		Dir: "testdata/transcripts",
		Setup: func(env *testscript.Env) error {
			env.Setenv("PATH", filepath.Dir(binary))
			env.Setenv("RELAY_DATABASE_URL", server.NewOutbox(t))
			env.Setenv("OTHER_DATABASE", server.NewDatabase(t))
			env.Setenv("CLOSED_ADDR", closedAddr(t))
			env.Values["broker"] = &scriptedBroker{}
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"exits": scriptExits, "same": scriptSame, "serve": scriptServe,
			"sql": func(ts *testscript.TestScript, _ bool, args []string) {
				if strings.HasSuffix(args[0], ".sql") {
					args[0] = ts.ReadFile(args[0])
				}
				_, err := query(t, ts.Getenv(append(args, "RELAY_DATABASE_URL")[1]), args[0])
				ts.Check(err)
			},
			"await": func(ts *testscript.TestScript, _ bool, args []string) {
				for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
					got, err := query(t, ts.Getenv("RELAY_DATABASE_URL"), args[0])
					if ts.Check(err); got == args[1] {
						return
					} else if time.Now().After(deadline) {
						ts.Fatalf("the query still gives %q", got)
					}
				}
			},
			"refuse": func(ts *testscript.TestScript, _ bool, args []string) {
				b := ts.Value("broker").(*scriptedBroker)
				b.mu.Lock()
				defer b.mu.Unlock()
				b.refused = args
			},
			"arrived": func(ts *testscript.TestScript, _ bool, args []string) {
				if got := ts.Value("broker").(*scriptedBroker).bodies(args[0]); !slices.Equal(got, args[1:]) {
					ts.Fatalf("the broker has %q", got)
				}
			},
		},
	})
}

func scriptExits(ts *testscript.TestScript, _ bool, args []string) {
	status := 0
	if exit, ok := errors.AsType[*exec.ExitError](ts.Exec("relay", args[1:]...)); ok {
		status = exit.ExitCode()
	}
	if strconv.Itoa(status) != args[0] {
		ts.Fatalf("the exit status was %d", status)
	}
}

// The scripts' own times are in 2020.
var recentTime = regexp.MustCompile(`20(2[1-9]|[3-9]\d)-\d\d-\d\dT[\d:.]{12}Z`)

func scriptSame(ts *testscript.TestScript, _ bool, args []string) {
	if got := recentTime.ReplaceAllString(ts.ReadFile("stdout"), "YYYY-MM-DDThh:mm:ss.sssZ"); got != ts.ReadFile(args[0]) {
		ts.Fatalf("standard output is not %s, but:\n%s", args[0], got)
	}
}

func scriptServe(ts *testscript.TestScript, _ bool, _ []string) {
	engine, err := relay.New(relay.Config{
		DatabaseURL: ts.Getenv("RELAY_DATABASE_URL"), Sink: ts.Value("broker").(*scriptedBroker),
		MaxAttempts: 2, RetryMin: time.Millisecond, RetryMax: time.Millisecond, PollInterval: 50 * time.Millisecond,
		Retention: relay.RetainForever, Logger: slog.New(slog.DiscardHandler),
	})
	ts.Check(err)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- engine.Run(ctx) }()
	ts.Defer(func() { cancel(); <-done })
}

// scriptedBroker stands in for a broker, so that a script can decide what it refuses.
type scriptedBroker struct {
	mu      sync.Mutex
	refused []string
	got     []sinks.Message
}

func (*scriptedBroker) Ready(context.Context) error { return nil }
func (*scriptedBroker) Close() error                { return nil }

func (b *scriptedBroker) Publish(_ context.Context, batch []sinks.Message) (results []sinks.Result) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, m := range batch {
		if slices.Contains(b.refused, m.Topic) {
			results = append(results, sinks.Result{Outcome: sinks.Refused, Err: errors.New("no queue takes " + m.Topic)})
		} else {
			results, b.got = append(results, sinks.Result{Outcome: sinks.Confirmed}), append(b.got, m)
		}
	}
	return results
}

func (b *scriptedBroker) bodies(key string) (bodies []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, m := range b.got {
		if m.Key == key {
			bodies = append(bodies, string(m.Body))
		}
	}
	return bodies
}
