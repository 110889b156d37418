package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

// Each name is that of a consumer, its queue or group, its database and its merchant.
const naiveName, inboxName = "naive", "inbox"

// Each consumer is killed at these answers of the card processor. About a
// third of the messages of the three acts ask for a charge.
var killAt = []int{act / 5, 2 * act / 5, 3 * act / 5}

func (d *demo) startCards(ctx context.Context) (*url.URL, error) {
	port, err := testenv.FreePort()
	if err != nil {
		return nil, err
	}
	addr := fmt.Sprint("127.0.0.1:", port)
	cards, err := d.start("cards", "", "-listen="+addr)
	if err != nil {
		return nil, err
	}
	return &url.URL{Scheme: "http", Host: addr, Path: "/"}, poll(ctx, func() (bool, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
		if err != nil {
			return false, stillRunning(cards)
		}
		return true, conn.Close()
	})
}

// billing is one consumer. It reaches the card processor through a proxy, which
// kills it at the worst moment: the card is charged, and it has not yet heard.
type billing struct {
	demo     *demo
	name     string
	merchant *url.URL
	proxy    *httptest.Server
	receiver *testenv.Process // nil if it reads the broker itself

	mu             sync.Mutex
	process        *testenv.Process
	answers, kills int
}

func (d *demo) startBilling(ctx context.Context, name string, cards *url.URL, fail func(error)) (*billing, error) {
	var migrate []string
	if name == inboxName {
		migrate = []string{"migrate", "--inbox"}
	}
	if err := d.createDatabase(ctx, name, migrate...); err != nil {
		return nil, err
	}
	b := &billing{demo: d, name: name, merchant: cards.JoinPath(name)}
	if name == inboxName && d.inPython {
		fmt.Println("Starting relay receive, since billing with the inbox is in Python")
		var err error
		if b.receiver, err = d.start("relay", name, "receive"); err != nil {
			return nil, err
		}
	}
	proxy := httputil.NewSingleHostReverseProxy(b.merchant)
	proxy.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) }
	proxy.ModifyResponse = func(*http.Response) error {
		if err := b.killIfDue(); err != nil {
			fail(err)
		}
		return nil
	}
	b.proxy = httptest.NewServer(proxy)
	context.AfterFunc(ctx, b.proxy.Close)
	b.mu.Lock()
	defer b.mu.Unlock()
	return b, b.start()
}

func (b *billing) start() (err error) {
	if b.receiver != nil {
		root, err := os.Getwd() // make runs the demo from there
		if err == nil {
			b.process, err = b.demo.start(root+"/clients/python/.venv/bin/python", b.name, root+"/examples/payments/billing.py", b.proxy.URL)
		}
		return err
	}
	b.process, err = b.demo.start("billing", b.name,
		"-name="+b.name, "-instance=demo", "-cards="+b.proxy.URL, "-naive="+strconv.FormatBool(b.name == naiveName))
	return err
}

func (b *billing) killIfDue() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.answers++; !slices.Contains(killAt, b.answers) {
		return nil
	}
	if err := b.process.Kill(); err != nil {
		return err
	}
	b.kills++
	fmt.Printf("  SIGKILL to the %s consumer at charge %d, before it hears that the card was charged\n", b.name, b.answers)
	return b.start()
}

// finish waits until the consumer has finished everything, stops it and counts.
func (b *billing) finish(ctx context.Context) (bill, error) {
	db, err := pgx.Connect(ctx, b.demo.postgres.URL(b.name))
	if err != nil {
		return bill{}, err
	}
	defer func() { _ = db.Close(ctx) }()
	err = poll(ctx, func() (bool, error) {
		time.Sleep(250 * time.Millisecond) // asking is dear
		drained, err := b.demo.broker.drained(ctx, b.name)
		if b.receiver != nil {
			err = errors.Join(err, stillRunning(b.receiver))
		}
		if drained && err == nil && b.name == inboxName {
			err = db.QueryRow(ctx, "SELECT NOT EXISTS (SELECT FROM inbox.parked WHERE run_after IS NOT NULL)").Scan(&drained)
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		return drained, errors.Join(err, stillRunning(b.process))
	})
	if err != nil {
		return bill{}, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := stop(ctx, b.process); err != nil {
		return bill{}, err
	}

	due, dueErr := collect[payment](ctx, b.demo.db, "SELECT id, cents FROM orders WHERE status <> 'placed'")
	rows, rowsErr := collect[payment](ctx, db, "SELECT order_id, cents FROM payments")
	charges, chargesErr := b.charges(ctx)
	return bill{due: len(due), kills: b.kills, charges: reconcile(due, charges), rows: reconcile(due, rows)},
		errors.Join(dueErr, rowsErr, chargesErr)
}

// charges asks the card processor what it took.
func (b *billing) charges(ctx context.Context) (charges []payment, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, b.merchant.JoinPath("charges").String(), nil)
	if err != nil {
		return nil, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	err = json.NewDecoder(response.Body).Decode(&charges)
	return charges, err
}
