//go:build faults

package faults

import (
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestTheOverviewShowsAnOutageAndItsEnd(t *testing.T) {
	onEachOwnBroker(t, func(t *testing.T, s server, newRig func() *rig.Rig) {
		// One relay serves its outbox directly, and the other as a daemon that keeps no sent rows.
		rigs, settings := []*rig.Rig{newRig(), newRig()}, [][]string{nil, {"RELAY_MAX_CONNECTIONS=10", "RELAY_RETENTION=none"}}
		proxy := testenv.NewProxy(t, testenv.SharedPostgres(t).Addr())
		commit := func() {
			for _, r := range rigs {
				r.Commit(rig.Spread(200, "k", 50)...)
			}
		}
		tags := regexp.MustCompile(`<[^>]*>`)
		shows := func(pattern string) {
			t.Helper()
			for _, r := range rigs {
				rig.Await(t, "the overview to show "+pattern, func() bool {
					status, page := r.Relays[0].Get("/")
					require.Equal(t, 200, status)
					return regexp.MustCompile(pattern).MatchString(strings.Join(strings.Fields(tags.ReplaceAllString(page, "")), " "))
				})
			}
		}
		for i, r := range rigs {
			r.StartVia(proxy.Addr(), settings[i]...)
		}
		commit()
		shows("The relay is working .* Pending 0 .* Sent 200 ")

		require.NoError(t, s.Kill())
		commit()
		const brokerDown = "(The broker is down|The relay is not sending).* Pending 200 not draining .* Sent 200 "
		shows(brokerDown)

		proxy.Refuse(true)
		shows("PostgreSQL is down .* Pending – not known")
		proxy.Refuse(false)
		shows(brokerDown)
		for _, r := range rigs {
			_, cause := r.Relays[0].Get("/readyz")
			assert.NotContains(t, cause, proxy.Addr(), "it still blames the database")
		}

		require.NoError(t, s.Start(t.Context()))
		shows("The relay is working .* Pending 0 .* Sent 400 ")
	})
}

func TestAGrowingBacklogIsAProblemEverywhere(t *testing.T) {
	t.Parallel()
	for name, settings := range map[string][]string{"overview": nil, "no retention": {"RELAY_RETENTION=none"}, "table": {"RELAY_SCHEMA=out*"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := rig.New(t, rig.RabbitMQ)
			relay := r.Start(with(settings, "RELAY_RATE_LIMIT=10")...)
			relay.AwaitReady()
			var writer sync.WaitGroup
			t.Cleanup(writer.Wait)
			writer.Go(func() {
				for tick := time.Tick(100 * time.Millisecond); t.Context().Err() == nil; <-tick {
					_, err := r.DB.Exec(t.Context(), `INSERT INTO outbox.messages (topic) SELECT $1 FROM generate_series(1, 5)`, r.Topic)
					assert.True(t, err == nil || t.Context().Err() != nil, err)
				}
			})
			rig.Await(t, "the page to say so", func() bool {
				_, page := relay.Get("/")
				require.NotContains(t, page, "Nothing is being sent")
				return strings.Contains(page, "backlog is growing")
			})
			rig.Await(t, "status to say so", func() bool {
				status := exec.CommandContext(t.Context(), testenv.RelayBinary(t), "status")
				status.Env = with(settings, "RELAY_DATABASE_URL="+r.DatabaseURL)
				text, _ := status.Output()
				t.Log(string(text))
				return status.ProcessState.ExitCode() == 3 && regexp.MustCompile(`(?s)BEHIND.*backlog is growing`).Match(text)
			})
		})
	}
}
