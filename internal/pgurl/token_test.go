package pgurl

import (
	"context"
	"net"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"
)

// farSocket only claims to lead to another machine.
type farSocket struct{ net.Conn }

func (farSocket) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1), Port: 5432} }

func TestNoTokenGoesToAnotherMachineWithoutTLS(t *testing.T) {
	for _, mode := range []string{"disable", "allow", "prefer"} {
		config, err := Parse("host=db user=relay sslmode=" + mode)
		require.NoError(t, err)
		conn := &config.ConnConfig.Config
		conn.LookupFunc = func(context.Context, string) ([]string, error) { return []string{"192.0.2.1"}, nil }
		conn.DialFunc = func(context.Context, string, string) (net.Conn, error) {
			near, far := net.Pipe()
			return farSocket{near}, far.Close()
		}
		UseTokens(conn, func(context.Context, string, uint16, string) (string, error) {
			t.Error("a token was made with sslmode", mode)
			return "", nil
		})
		_, err = pgconn.ConnectConfig(t.Context(), conn)
		require.ErrorIs(t, err, errUnencrypted, mode)
	}
}
