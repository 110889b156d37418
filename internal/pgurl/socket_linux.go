package pgurl

import (
	"errors"
	"net"
	"strings"
	"syscall"
)

const tcpUserTimeout = 18 // as in linux/tcp.h

func limitUnacknowledged(dialer *net.Dialer, millis int) {
	dialer.Control = func(network, _ string, socket syscall.RawConn) (err error) {
		if !strings.HasPrefix(network, "tcp") {
			return nil
		}
		controlErr := socket.Control(func(fd uintptr) { err = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, tcpUserTimeout, millis) })
		return errors.Join(controlErr, err)
	}
}
