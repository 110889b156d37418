//go:build faults

package sinks

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
	"github.com/outboxrelay/outbox-relay/internal/testenv/webhooktest"
	"github.com/outboxrelay/outbox-relay/test/internal/rig"
)

// rigOnWebhook has a URL whose every part but the host is secret.
func rigOnWebhook(t *testing.T) (*rig.Rig, *webhooktest.Endpoint) {
	t.Parallel()
	e := webhooktest.New(t, nil)
	return rig.OnTopic(t, "orders", e.Drain, "RELAY_SINK=webhook", "RELAY_WEBHOOK_SECRET="+e.Secret,
		"RELAY_WEBHOOK_URL=http://hunter2:hunter2@"+e.Addr+"/hunter2?token=hunter2", "RELAY_RETRY_MIN=20ms", "RELAY_RETRY_MAX=200ms"), e
}

// answering gives a status to the keys with a prefix, and repeats the request's address as error pages do.
func answering(status int, keyPrefix string) webhooktest.Handler {
	return func(w http.ResponseWriter, r webhooktest.Request) bool {
		if !strings.HasPrefix(r.Header.Get("outbox-key"), keyPrefix) {
			return false
		}
		http.Error(w, "cannot POST "+r.RequestURI, status)
		return true
	}
}

func command(r *rig.Rig, args string, env ...string) string {
	cmd := exec.CommandContext(r.T.Context(), testenv.RelayBinary(r.T), strings.Fields(args)...)
	cmd.Env = slices.Concat(r.Broker.Env(), []string{"RELAY_DATABASE_URL=" + r.DatabaseURL}, env)
	out, _ := cmd.CombinedOutput() // the callers judge what it says
	return string(out)
}

func TestKilledRelaysLoseAndReorderNothingOnAWebhook(t *testing.T) {
	t.Parallel()
	e := webhooktest.New(t, nil)
	link := testenv.NewProxy(t, e.Addr)
	r := rig.OnTopic(t, "orders", e.Drain, "RELAY_SINK=webhook", "RELAY_WEBHOOK_URL=http://"+link.Addr(), "RELAY_WEBHOOK_SECRET="+e.Secret)
	assert.Positive(t, r.SurviveKills(link).Duplicates)
}

func TestAWebhooksOutageKillsNothingAndShowsNoSecret(t *testing.T) {
	r, e := rigOnWebhook(t)
	e.Handle(answering(http.StatusNotFound, ""))
	ids := r.Commit(rig.Spread(20, "k", 5)...)
	relay := r.Start("RELAY_MAX_ATTEMPTS=1", "RELAY_LOG_LEVEL=debug")
	relay.AwaitUnready("404 Not Found: cannot POST")
	_, readiness := relay.Get("/readyz")
	assert.Equal(t, 20, r.Count(`status = 'pending'`))
	for _, args := range []string{"status", "status --json", "trace " + ids[0], "doctor"} {
		out := command(r, args)
		assert.Contains(t, out, "404 Not Found: cannot POST", args)
		assert.NotContains(t, out, "hunter2", args)
	}
	assert.Regexp(t, `FAILURE +delivery`, command(r, "doctor"))

	e.Handle(answering(http.StatusInternalServerError, ""))
	r.AwaitRows(5, `pushbacks >= 3 AND last_error LIKE '%500 Internal Server Error: cannot POST%'`)
	assert.Zero(t, r.Count(`attempts > 0`))
	shown := command(r, "status") + command(r, "trace "+ids[0]) + command(r, "doctor")
	assert.Contains(t, shown, "5 retrying, for example after: the webhook answered 500")
	assert.Contains(t, shown, e.Addr+" takes connections")
	assert.NotRegexp(t, "hunter2|"+regexp.QuoteMeta(e.Secret[6:]), shown+readiness+relay.Log())

	// A 500 that is still under way at the recovery may be charged.
	require.NoError(t, relay.Kill())
	e.Handle(nil)
	r.Start()
	r.Audit(0)
	assert.NotContains(t, command(r, "status")+command(r, "doctor"), "404", "the outage is over")
}

func TestAPoisonMessageHoldsOnlyItsKeyOnAWebhook(t *testing.T) {
	r, e := rigOnWebhook(t)
	e.Handle(answering(http.StatusInternalServerError, "poison"))
	r.Commit(rig.Following(2, "poison")...)
	relay := r.Start("RELAY_MAX_ATTEMPTS=3")
	r.AwaitRows(1, `status = 'retrying' AND pushbacks >= 4 AND attempts = 0`)
	relay.AwaitLog("500 Internal Server Error")

	r.Commit(rig.Spread(50, "k", 10)...)
	r.AwaitRows(1, `status = 'dead' AND attempts = 3`)
	r.Commit(rig.Row{Key: "other", Headers: map[string]any{"note": "a\nb"}})
	r.AwaitRows(1, `status = 'dead' AND last_error LIKE '%"note"%'`)
	assert.Equal(t, 50, r.Audit(3).Arrived)
}

func TestAWebhooksRetryAfterIsHonoured(t *testing.T) {
	r, e := rigOnWebhook(t)
	e.Handle(func(w http.ResponseWriter, _ webhooktest.Request) bool {
		e.Handle(nil)
		w.Header().Set("Retry-After", "2")
		w.WriteHeader(http.StatusTooManyRequests)
		return true
	})
	r.Commit(rig.Following(3, "k")...)
	relay := r.Start()
	relay.AwaitLog("as Retry-After asks")
	r.Commit(rig.Spread(10, "other", 10)...)
	r.Audit(0)
	requests := e.Requests()
	assert.Len(t, requests, 14)
	assert.GreaterOrEqual(t, requests[1].At.Sub(requests[0].At), 2*time.Second)
	assert.Zero(t, r.Count(`attempts > 0`))
}

// The rows would take one batch longer than its claim may last.
func TestASlowWebhookGetsEachMessageOnce(t *testing.T) {
	for _, delivery := range []string{"at-least-once", "at-most-once"} {
		t.Run(delivery, func(t *testing.T) {
			r, e := rigOnWebhook(t)
			e.Handle(func(http.ResponseWriter, webhooktest.Request) bool { time.Sleep(300 * time.Millisecond); return false })
			r.Commit(rig.Spread(80, "k", 40)...)
			r.Exec(`UPDATE outbox.messages SET destination = 'slow'`)
			r.Start("RELAY_DESTINATION=slow", "RELAY_DELIVERY="+delivery, "RELAY_CLAIM_TIMEOUT=5s", "RELAY_WEBHOOK_CONCURRENCY=8")
			r.AwaitRows(80, `status = 'sent'`)
			assert.Zero(t, r.Audit(0).Duplicates)
			assert.Zero(t, r.Count(`pushbacks > 0`))
			assert.LessOrEqual(t, e.Peak(), 8)
		})
	}
}

func TestAWebhookThatHangsOnOneMessageServesTheOthers(t *testing.T) {
	r, e := rigOnWebhook(t)
	hung := r.Commit(rig.Following(3, "hung")...)
	e.Handle(func(_ http.ResponseWriter, request webhooktest.Request) bool {
		if request.ID == hung[0] {
			<-request.Context().Done()
		}
		return request.ID == hung[0]
	})
	r.Start("RELAY_WEBHOOK_TIMEOUT=500ms", "RELAY_WORKERS=1")
	r.AwaitRows(1, `status = 'retrying' AND last_error LIKE '%did not answer within 500ms%'`)
	r.Commit(rig.Spread(60, "k", 30)...)
	r.AwaitRows(60, `status = 'sent'`)
	assert.False(t, slices.ContainsFunc(e.Requests(), func(r webhooktest.Request) bool { return r.ID == hung[1] }), "it overtook one that timed out")
	e.Handle(nil)
	r.Audit(0)
}

func TestAWebhookDestinationHasItsOwnAuthorityAndRotatingSecrets(t *testing.T) {
	r, plain := rigOnWebhook(t)
	certs, err := testenv.NewCerts(t.TempDir())
	require.NoError(t, err)
	e, next, file := webhooktest.New(t, certs.ServerTLS()), webhooktest.NewSecret(), filepath.Join(t.TempDir(), "secrets")
	settings := []string{"RELAY_DESTINATIONS=default,crm", "RELAY_TO_CRM_WEBHOOK_URL=" + e.URL, "RELAY_TO_CRM_WEBHOOK_TLS_CA_FILE=" + certs.CAFile,
		"RELAY_TO_CRM_WEBHOOK_TLS_CERT_FILE=" + certs.ClientCertFile, "RELAY_TO_CRM_WEBHOOK_TLS_KEY_FILE=" + certs.ClientKeyFile}
	require.Contains(t, command(r, "run", settings...), "RELAY_TO_CRM_WEBHOOK_SECRET", "another address does not get the plain secret")

	require.NoError(t, os.WriteFile(file, []byte(e.Secret+"\n"), 0o600))
	relay := r.Start(append(settings, "RELAY_TO_CRM_WEBHOOK_SECRET_FILE="+file, "RELAY_TO_CRM_WEBHOOK_AUTHORIZATION=Bearer abc")...)
	const write = `INSERT INTO outbox.messages (destination, topic, payload) VALUES ('crm', 'a', '1'), ('default', 'a', '2')`
	r.Exec(write)
	r.AwaitRows(2, `status = 'sent'`)
	e.Trust(next)
	r.Exec(write)
	r.AwaitRows(3, `status = 'sent'`)
	relay.AwaitUnready("401")
	require.NoError(t, os.WriteFile(file, []byte("\uFEFF\""+e.Secret+"\"\r\n"+next+" \r\n"), 0o600))
	r.AwaitRows(4, `status = 'sent' AND attempts = 0`)

	requests := e.Requests()
	last := requests[len(requests)-1]
	assert.True(t, last.VerifiedBy(e.Secret) && last.VerifiedBy(next))
	assert.Equal(t, "Bearer abc", last.Header.Get("Authorization"))
	assert.Len(t, plain.Requests(), 2)
}

func TestTheREADMEsWebhookCommandsWork(t *testing.T) {
	r, _ := rigOnWebhook(t)
	readme, err := os.ReadFile("../../README.md")
	require.NoError(t, err)
	block := func(language, containing string) string {
		match := regexp.MustCompile("```" + language + "\n([^`]*" + containing + "[^`]*)```").FindSubmatch(readme)
		require.NotNil(t, match, containing)
		return string(match[1])
	}
	port, err := testenv.FreePort()
	require.NoError(t, err)
	root, err := filepath.Abs("../..")
	require.NoError(t, err)
	script := strings.NewReplacer(":8090", fmt.Sprint(":", port), "bin/relay", testenv.RelayBinary(t)).Replace(block("sh", "RELAY_SINK=webhook"))
	cmd := exec.Command("sh", "-c", `cd "$0"`+"\n"+script+"wait", root)
	cmd.Env = append(os.Environ(), "RELAY_DATABASE_URL="+r.DatabaseURL, "RELAY_HTTP_ADDR=off")
	workspace, err := testenv.NewWorkspace("readme")
	require.NoError(t, err)
	t.Cleanup(workspace.Close)
	shell, err := workspace.Spawn("sh", cmd)
	require.NoError(t, err)

	r.Exec(block("sql", "INSERT"))
	r.AwaitRows(1, `status = 'sent'`)
	rig.Await(t, "the endpoint to print the message", func() bool { return regexp.MustCompile(`verified .*"orders.paid".*1999`).MatchString(shell.Log()) })
}
