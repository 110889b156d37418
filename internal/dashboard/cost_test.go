package dashboard

import (
	"flag"
	"log/slog"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"net/url"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

var (
	sentRows     = flag.Int("sent", 5_000_000, "sent rows in BenchmarkPages")
	deadRows     = flag.Int("dead", 100_000, "its dead rows, each of which holds another")
	keptDatabase = flag.String("database", "", "the URL of an empty outbox for it to fill, or of one that it has filled")
)

// fillForPages goes on where an earlier run stopped. No two dead rows have the same error or key,
// which is the worst case. Three fifths of them share a reason, and the others have 100.
func (r *rig) fillForPages() {
	for r.value(`SELECT (count(*) < $1)::text FROM outbox.messages`, *sentRows) == "true" {
		r.exec(`INSERT INTO outbox.messages (topic, key, payload, status, created_at, sent_at)
			SELECT 't' || n % 5, 'k' || n / 10, repeat('x', 100), 'sent', at, at
			FROM (SELECT count(*) AS done FROM outbox.messages) d, generate_series(done + 1, least(done + 500000, $1::int)) n,
			LATERAL (SELECT now() - ($1::int - n) / 100 * interval '1s') t (at)`, *sentRows)
	}
	r.exec(`INSERT INTO outbox.messages (topic, key, payload, status, last_error)
		SELECT 't0', 'k' || n, repeat('x', 100), status, CASE status WHEN 'dead' THEN format(
		       'refused: 312 NO_ROUTE: no queue is bound to the exchange "orders" for the routing key "tenant-%s.orders.paid.v%s"',
		       100000 + n, CASE WHEN n % 5 < 3 THEN 0 ELSE n % 250 END) END
		FROM unnest('{dead,held}'::text[]) status, generate_series(1, $1::int) n
		WHERE NOT EXISTS (SELECT FROM outbox.messages WHERE status = 'held') ORDER BY status, n`, *deadRows)
	r.exec(`UPDATE outbox.messages SET status = 'dead' WHERE status = 'retrying'`)
	r.exec(`INSERT INTO outbox.lanes (destination, lane) SELECT 'default', generate_series(0, 31) ON CONFLICT DO NOTHING`)
	r.exec(`VACUUM ANALYZE outbox.messages`)
}

// BenchmarkPages times each page over HTTP, beside many rows. ms-worst includes the first request.
func BenchmarkPages(b *testing.B) {
	address := *keptDatabase
	if address == "" {
		address = testenv.SharedPostgres(b).NewOutbox(b)
	}
	pool, err := pgxpool.New(b.Context(), address)
	require.NoError(b, err)
	b.Cleanup(pool.Close)
	jar, _ := cookiejar.New(nil)
	r := &rig{t: b, db: pool, client: &http.Client{Jar: jar, Timeout: time.Minute}, state: engine.NewState()}
	r.fillForPages()
	r.Dashboard = New(Config{
		Destination: "default", Retains: true, Engine: r, Admin: admin.New(outboxdb.New(pool, outboxdb.DefaultSchema)),
		Log: slog.New(slog.DiscardHandler), Token: func() (string, error) { return testToken, nil },
	})
	r.server = httptest.NewServer(r.Handler())
	b.Cleanup(r.server.Close)
	r.signedIn()

	id := r.value(`SELECT id FROM outbox.messages WHERE status = 'dead' LIMIT 1`)
	reason := r.get("dead").find(b, `href="dead\?(reason=[^"]*)"`)
	exact := r.get("dead?"+reason).find(b, `href="retry\?status=dead&(error=[^"]*)"`)
	search := func(text string) string { return "search?q=" + url.QueryEscape(text) }
	for _, page := range [][2]string{
		{"overview", ""}, {"dead", "dead"}, {"dead-split", "dead?" + reason}, {"blocked", "blocked"},
		{"preview-all", "discard?status=dead"}, {"preview-reason", "retry?status=dead&" + reason}, {"preview-error", "retry?status=dead&" + exact},
		{"list", "messages"}, {"list-sent", "messages?status=sent"}, {"list-held", "messages?status=held"}, {"list-key", "messages?key=k7"},
		{"list-reason", "messages?status=dead&" + reason}, {"list-error", "messages?status=dead&" + exact},
		{"message", "message?id=" + id}, {"search-id", search("“" + id + "”.")}, {"search-key", search("“k7”.")},
		{"search-start", search(id[:4])}, {"search-end", search("…" + id[24:])}, {"search-nothing", search("{ “abcdefabcdef” }.")},
	} {
		r.timePage(b, page[0], page[1])
	}
	b.Run("retried", func(b *testing.B) {
		preview, started := r.get("retry?status=dead"), time.Now()
		action := r.confirm(preview, "")
		require.Equal(b, "/action", action.url.Path, action.text())
		b.Logf("retrying them all took %s", time.Since(started))
		r.timePage(b, "action", action.url.RequestURI()[1:])
		r.timePage(b, "overview", "")
	})
}

func (r *rig) timePage(b *testing.B, name, path string) {
	b.Run(name, func(b *testing.B) {
		var worst time.Duration
		for b.Loop() {
			r.status.outdated.Store(true)
			started := time.Now()
			require.Equal(b, http.StatusOK, r.get(path).status)
			worst = max(worst, time.Since(started))
		}
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(b.Elapsed().Seconds()*1000/float64(b.N), "ms")
		b.ReportMetric(worst.Seconds()*1000, "ms-worst")
	})
}
