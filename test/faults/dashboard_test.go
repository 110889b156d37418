//go:build faults

package faults

import (
	"html"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

func TestARetryFromTheDashboardHappensOnceAndIsFollowed(t *testing.T) {
	const token = "a-token-for-the-test"
	rig.OnEachBroker(t, func(t *testing.T, r *rig.Rig) {
		relay := r.Start(with(fewAttempts, "RELAY_ADMIN_TOKEN="+token)...)
		relay.AwaitReady()
		missing := r.Topic + "-later"
		r.Commit(rig.Row{Topic: missing, Key: "a"}, rig.Row{Topic: missing, Key: "b"}, rig.Row{Key: "a"})
		r.AwaitRows(2, `status = 'dead'`)

		jar, err := cookiejar.New(nil)
		require.NoError(t, err)
		client := &http.Client{Jar: jar, Timeout: rig.Patience}
		// read posts the form, if there is one.
		read := func(target string, form url.Values) (address, page string) {
			method := http.MethodGet
			if form != nil {
				method = http.MethodPost
			}
			request, err := http.NewRequestWithContext(t.Context(), method, target, strings.NewReader(form.Encode()))
			require.NoError(t, err)
			request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
			response, err := client.Do(request)
			require.NoError(t, err)
			defer response.Body.Close()
			body, err := io.ReadAll(response.Body)
			require.NoError(t, err)
			return response.Request.URL.String(), string(body)
		}
		preview := func() (confirm func() string) {
			address, page := read(relay.URL("/retry?status=dead"), nil)
			form := url.Values{}
			for _, field := range regexp.MustCompile(`type="hidden" name="(\w+)" value="([^"]*)"`).FindAllStringSubmatch(page, -1) {
				form.Set(field[1], html.UnescapeString(field[2]))
			}
			return func() string {
				action, _ := read(address, form)
				return action
			}
		}
		follow := func(action, want string) {
			rig.Await(t, want, func() bool {
				_, page := read(action, nil)
				return strings.Contains(page, want) && strings.Contains(page, "on-call via the dashboard")
			})
		}
		signIn := func() { read(relay.URL("/signin"), url.Values{"name": {"on-call"}, "token": {token}}) }
		signIn()

		confirm, otherTab := preview(), preview()
		action := confirm()
		follow(action, "2 messages are dead again")
		assert.Equal(t, []string{action, action}, []string{confirm(), otherTab()})
		assert.Equal(t, 2, r.Count(`status = 'dead' AND cardinality(action_ids) = 1`))

		// A client can take longer to learn of a new topic than a few quick attempts last.
		stop(relay)
		require.NoError(t, r.Broker.AddTopic(t.Context(), missing))
		relay = r.Start(with(endlessAttempts, "RELAY_ADMIN_TOKEN="+token)...)
		relay.AwaitReady()
		signIn()
		follow(relay.URL("/action?id=1"), "2 messages are dead again")
		follow(preview()(), "2 messages are sent")
		assert.Equal(t, 3, r.Audit(0).Arrived)
	})
}
