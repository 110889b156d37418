package testenv

import (
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestProxyFaults(t *testing.T) {
	t.Parallel()
	echo, err := net.Listen("tcp4", loopback(0))
	require.NoError(t, err)
	defer echo.Close()
	go func() {
		for {
			conn, err := echo.Accept()
			if err != nil {
				return
			}
			go func() { _, _ = io.Copy(conn, conn); _ = conn.Close() }()
		}
	}()
	proxy := NewProxy(t, echo.Addr().String())
	greet := func() net.Conn {
		conn, err := net.Dial("tcp", proxy.Addr())
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		_, _ = conn.Write([]byte{1}) // a refused connection may be closed already
		return conn
	}
	answer := func(conn net.Conn, within time.Duration) error {
		require.NoError(t, conn.SetReadDeadline(time.Now().Add(within)))
		_, err := conn.Read(make([]byte, 1))
		return err
	}

	proxy.Freeze()
	conn := greet()
	require.ErrorIs(t, answer(conn, 200*time.Millisecond), os.ErrDeadlineExceeded)
	proxy.Thaw()
	require.NoError(t, answer(conn, patience))

	proxy.Cut()
	require.ErrorIs(t, answer(conn, patience), io.EOF)
	conn = greet()
	require.NoError(t, answer(conn, patience))

	proxy.Refuse(true)
	require.ErrorIs(t, answer(conn, patience), io.EOF)
	err = answer(greet(), patience)
	require.Error(t, err)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	proxy.Refuse(false)
	require.NoError(t, answer(greet(), patience))
}
