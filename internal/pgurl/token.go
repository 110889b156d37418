package pgurl

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/outboxrelay/outbox-relay/internal/remedy"
)

var errUnencrypted = remedy.With(errors.New("a token is not sent to another machine without TLS"),
	"Turn on the server's TLS, and give the address sslmode=verify-full and an sslrootcert.")

// UseTokens makes one connection log in with a token for whichever of its hosts
// it is trying. A Unix socket has no host, and gets none.
func UseTokens(conn *pgconn.Config, token func(ctx context.Context, host string, port uint16, user string) (string, error)) {
	// pgx has one password for all hosts, and its hooks see only the address that it dialled.
	lookup, resolved := conn.LookupFunc, map[string][]string{}
	conn.LookupFunc = func(ctx context.Context, host string) ([]string, error) {
		ips, err := lookup(ctx, host)
		resolved[host] = append(resolved[host], ips...)
		return ips, err
	}
	// This is the connection's own copy of the settings. Beside an error, pgx closes the socket that it gets back.
	conn.AfterNetConnect = func(ctx context.Context, own *pgconn.Config, socket net.Conn) (_ net.Conn, err error) {
		own.Password = ""
		peer, ok := socket.RemoteAddr().(*net.TCPAddr)
		if !ok {
			return socket, nil
		}
		if _, encrypted := socket.(*tls.Conn); !encrypted && !peer.IP.IsLoopback() {
			return socket, errUnencrypted
		}
		for _, host := range hosts(own) {
			if int(host.Port) == peer.Port && slices.ContainsFunc(resolved[host.Host], func(ip string) bool { return peer.IP.Equal(net.ParseIP(ip)) }) {
				own.Password, err = token(ctx, host.Host, host.Port, own.User)
				return socket, err
			}
		}
		return socket, fmt.Errorf("no token for %s, which is none of the address's hosts", peer)
	}
}
