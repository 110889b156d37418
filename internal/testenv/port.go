package testenv

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
)

// Ports come from below the range that kernels give to outgoing connections,
// so none of those can take a stopped server's port.
const (
	firstPort = 20000
	portCount = 12000
)

// reservations keeps the sockets from the garbage collector, which would close them.
var reservations sync.Map

// FreePort returns a loopback TCP port that no other call, in this process or
// another, returns while this process lives. The reservation is a UDP socket
// with the same number, which leaves the TCP port free and needs no cleaning up.
func FreePort() (int, error) {
	var err error
	for range 1000 {
		port := firstPort + rand.IntN(portCount)
		if err = reserve(port); err == nil {
			return port, nil
		}
	}
	return 0, fmt.Errorf("find a free port: %w", err)
}

func reserve(port int) error {
	reservation, err := net.ListenPacket("udp4", loopback(port))
	if err != nil {
		return err
	}
	probe, err := net.Listen("tcp4", loopback(port))
	if err != nil {
		_ = reservation.Close()
		return err
	}
	reservations.Store(port, reservation)
	return probe.Close()
}

func freePorts(ports ...*int) (err error) {
	for _, port := range ports {
		if *port, err = FreePort(); err != nil {
			return err
		}
	}
	return nil
}

func loopback(port int) string {
	return net.JoinHostPort("127.0.0.1", strconv.Itoa(port))
}
