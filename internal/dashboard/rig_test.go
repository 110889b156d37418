package dashboard

import (
	"context"
	"crypto/rand"
	"errors"
	"html"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"net/url"
	"os"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/admin"
	"github.com/outboxrelay/outbox-relay/internal/engine"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	testToken = "a-token-for-the-tests"
	// nasty would run, restyle or reverse a page that took it for anything but text.
	nasty = `"'><script>window.ran=1</script><img src=x onerror="window.ran=1">` + "\x1b[31m\u202e\r\n&amp;"
	// nastyShown is what a reader should see of it.
	nastyShown = `"'><script>window.ran=1</script><img src=x onerror="window.ran=1">\x1b[31m\u202e\r`
)

// rig is a dashboard on a real outbox. The test plays the engine, by setting its state.
type rig struct {
	*Dashboard
	t      testing.TB
	db     *pgxpool.Pool // the test's own
	pool   *pgxpool.Pool // the dashboard's
	role   string        // the dashboard's, with only the documented grants
	proxy  *testenv.Proxy
	server *httptest.Server
	client *http.Client

	token        atomic.Pointer[string]
	unready      atomic.Pointer[string]
	backlogReads atomic.Int64

	mu    sync.Mutex
	state engine.State
}

func (r *rig) set(change func(*engine.State)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.state)
}

func (r *rig) State() (s engine.State) {
	r.set(func(now *engine.State) {
		s = *now
		s.Delays, s.Settled = maps.Clone(s.Delays), maps.Clone(s.Settled)
	})
	return s
}

func (r *rig) Ready() error {
	if why := r.unready.Load(); why != nil {
		return errors.New(*why)
	}
	return nil
}

func (r *rig) Backlog() (outboxdb.Backlog, error) {
	r.backlogReads.Add(1)
	return outboxdb.Backlog{Rows: map[string]int64{"pending": 7, "retrying": 2, "held": 3, "dead": 1}}, nil
}

func newRig(t testing.TB) *rig {
	postgres := testenv.SharedPostgres(t)
	address := postgres.NewOutbox(t)
	r := &rig{t: t, proxy: testenv.NewProxy(t, postgres.Addr()), role: "r" + strings.ToLower(rand.Text())}
	open := func(address string) *pgxpool.Pool {
		pool, err := pgxpool.New(context.Background(), address+"&pool_max_conns=2")
		require.NoError(t, err)
		t.Cleanup(pool.Close)
		return pool
	}
	r.db = open(address)
	r.exec(`CREATE ROLE ` + r.role + ` LOGIN`)
	r.grant("relay")
	r.grant("operator")
	_, database, _ := strings.Cut(address, postgres.Addr())
	r.pool = open("postgres://" + r.role + "@" + r.proxy.Addr() + database)
	r.exec(`INSERT INTO outbox.lanes (destination, lane) SELECT 'default', generate_series(0, 31)`)
	r.token.Store(new(testToken))

	r.state = engine.NewState()
	r.state.DatabaseUp, r.state.SinkUp = true, true
	r.Dashboard = New(Config{
		Destination: "default", Sink: "rabbitmq", Retains: true, Engine: r, Admin: admin.New(outboxdb.New(r.pool, outboxdb.DefaultSchema)),
		Hosts: []string{"relay.example.com"}, Log: slog.New(slog.NewTextHandler(t.Output(), nil)),
		Token: func() (string, error) { return *r.token.Load(), nil },
	})
	r.readLimit = time.Minute
	r.server = httptest.NewServer(r.Handler())
	t.Cleanup(r.server.Close)
	jar, err := cookiejar.New(nil)
	require.NoError(t, err)
	r.client = &http.Client{Jar: jar, Timeout: 2 * time.Minute}
	return r
}

// grant gives the dashboard's role what docs/schema.md lists for a kind of role.
func (r *rig) grant(kind string) {
	page, err := os.ReadFile("../../docs/schema.md")
	require.NoError(r.t, err)
	for _, match := range regexp.MustCompile(`(?m)^(GRANT [^;]* TO )outbox_`+kind+`;`).FindAllStringSubmatch(string(page), -1) {
		r.exec(match[1] + r.role)
	}
}

func (r *rig) exec(sql string, args ...any) {
	r.t.Helper()
	_, err := r.db.Exec(r.t.Context(), sql, args...)
	require.NoError(r.t, err)
}

func (r *rig) value(sql string, args ...any) (text string) {
	r.t.Helper()
	require.NoError(r.t, r.db.QueryRow(r.t.Context(), sql, args...).Scan(&text))
	return text
}

func (r *rig) add(status, key, lastError string) (id string) {
	r.t.Helper()
	return r.value(`INSERT INTO outbox.messages (topic, status, key, last_error, payload)
		VALUES ('orders', $1, $2, nullif($3, ''), '{"n":1}') RETURNING id`, status, key, lastError)
}

// addNasty adds a dead message with nasty in every field, and one that it holds.
func (r *rig) addNasty() (id string) {
	id = r.value(`INSERT INTO outbox.messages (status, topic, exchange, key, type, content_type, payload, headers, properties, last_error, failures)
		VALUES ('dead', $1::text, $1, $1, $1, $1, $1, jsonb_build_object($1, $1), jsonb_build_object('reply_to', $1), $1,
		        jsonb_build_array(jsonb_build_object('at', now(), 'outcome', 'refused', 'error', $1))) RETURNING id`, nasty)
	r.add("held", nasty, "")
	return id
}

func (r *rig) statuses() string {
	return r.value(`SELECT string_agg(status, ' ' ORDER BY seq) FROM outbox.messages`)
}

type page struct {
	status int
	header http.Header
	url    *url.URL
	html   string
}

var tags = regexp.MustCompile(`<[^>]*>`)

// text is what a reader sees, with single spaces.
func (p page) text() string {
	return strings.Join(strings.Fields(html.UnescapeString(tags.ReplaceAllString(p.html, ""))), " ")
}

// find returns the first group of a pattern in the markup.
func (p page) find(t testing.TB, pattern string) string {
	t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(p.html)
	require.NotNil(t, match, "%s in %s", pattern, p.html)
	return html.UnescapeString(match[1])
}

// send takes headers as names and values in turn.
func (r *rig) send(method, path string, form url.Values, headers ...string) page {
	r.t.Helper()
	request, err := http.NewRequestWithContext(r.t.Context(), method, r.server.URL+"/"+path, strings.NewReader(form.Encode()))
	require.NoError(r.t, err)
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	request.Host = request.Header.Get("Host")
	response, err := r.client.Do(request)
	require.NoError(r.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(r.t, err)
	return page{response.StatusCode, response.Header, response.Request.URL, string(body)}
}

func (r *rig) get(path string, headers ...string) page {
	r.t.Helper()
	return r.send(http.MethodGet, path, nil, headers...)
}

func (r *rig) signedIn() *rig {
	p := r.send(http.MethodPost, "signin", url.Values{"name": {"on-call"}, "token": {testToken}, "next": {"blocked"}})
	require.Equal(r.t, "/blocked", p.url.Path)
	return r
}

// confirm submits a preview's form, as a browser would.
func (r *rig) confirm(preview page, note string, headers ...string) page {
	r.t.Helper()
	return r.send(http.MethodPost, preview.find(r.t, `confirm" method="post" action="([^"]*)"`), url.Values{
		"until": {preview.find(r.t, `name="until" value="([^"]*)"`)},
		"seen":  {preview.find(r.t, `name="seen" value="([^"]*)"`)},
		"note":  {note},
	}, headers...)
}

// overviewSays waits until the overview has the text.
func (r *rig) overviewSays(want string) (p page) {
	r.t.Helper()
	assert.Eventually(r.t, func() bool {
		r.status.outdated.Store(true)
		p = r.get("")
		return strings.Contains(p.text(), want)
	}, time.Minute, 20*time.Millisecond)
	require.Contains(r.t, p.text(), want)
	return p
}
