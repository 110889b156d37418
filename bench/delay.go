package main

import (
	"bytes"
	"io"
	"net"
	"time"
)

const addedDelay = time.Millisecond

// delay returns an address that leads to target, with addedDelay on each round
// trip. Like a longer wire, it holds data back without limiting how much flows.
func (b *bench) delay(target string) (string, error) {
	listener, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	b.onClose(func() { _ = listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go link(client, target)
		}
	}()
	return listener.Addr().String(), nil
}

// link delays the answers alone, because Go cannot sleep for half a millisecond.
func link(client net.Conn, target string) {
	defer func() { _ = client.Close() }()
	server, err := net.DialTimeout("tcp4", target, 10*time.Second)
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(server, client)
		_ = server.Close()
	}()

	type chunk struct {
		data []byte
		due  time.Time
	}
	wire := make(chan chunk, 1024)
	go func() {
		defer close(wire)
		buffer := make([]byte, 64<<10)
		for {
			n, err := server.Read(buffer)
			if err != nil {
				return
			}
			wire <- chunk{bytes.Clone(buffer[:n]), time.Now().Add(addedDelay)}
		}
	}()
	for c := range wire {
		time.Sleep(time.Until(c.due))
		_, _ = client.Write(c.data) // if the client has gone, the copy above ends the link
	}
}
