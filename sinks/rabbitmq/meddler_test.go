package rabbitmq_test

import (
	"encoding/binary"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// AMQP methods, as class and method ids.
const (
	connectionClose = "\x00\x0a\x00\x32"
	channelClose    = "\x00\x14\x00\x28"
	exchangeDeclare = "\x00\x28\x00\x0a"
	basicPublish    = "\x00\x3c\x00\x28"
)

// frame is one AMQP frame, from its type to its end marker.
type frame []byte

func (f frame) is(method string) bool { return f[0] == 1 && string(f[7:11]) == method }

// closing is a connection.close or channel.close in place of f.
func (f frame) closing(method string, code uint16, text string) frame {
	channel := f[1:3]
	if method == connectionClose {
		channel = []byte{0, 0}
	}
	payload := binary.BigEndian.AppendUint16([]byte(method), code)
	payload = slices.Concat(payload, []byte{byte(len(text))}, []byte(text), []byte(basicPublish))
	return slices.Concat([]byte{1}, []byte(channel), binary.BigEndian.AppendUint32(nil, uint32(len(payload))), payload, []byte{0xCE})
}

// meddle returns the address of a proxy to the broker, for what no version at
// hand does. Frames pass through change both ways, and nil cuts the connection.
func meddle(t *testing.T, change func(frame) frame) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	forward := func(to, from net.Conn, greeting int64) {
		defer to.Close()
		defer from.Close()
		_, err := io.CopyN(to, from, greeting)
		for err == nil {
			head := make([]byte, 7)
			if _, err := io.ReadFull(from, head); err != nil {
				return
			}
			f := slices.Concat(head, make([]byte, binary.BigEndian.Uint32(head[3:])+1))
			if _, err := io.ReadFull(from, f[7:]); err != nil {
				return
			}
			if f = change(f); f == nil {
				return
			}
			_, err = to.Write(f)
		}
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			server, err := net.Dial("tcp", broker.Addr())
			if err != nil {
				_ = client.Close()
				continue
			}
			go forward(server, client, int64(len("AMQP0091")))
			go forward(client, server, 0)
		}
	}()
	return listener.Addr().String()
}
