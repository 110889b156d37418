package servicebus

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
)

const (
	frameHeader  = 8
	largestFrame = 1 << 20

	// AMQP 1.0 descriptors.
	attach, disposition  = "\x00\x53\x12", "\x00\x53\x15"
	released, modified   = "\x00\x53\x26", "\x00\x53\x27"
	detach, end, closing = "\x00\x53\x16", "\x00\x53\x17", "\x00\x53\x18"
	failure              = "\x00\x53\x1d"
)

var (
	errNoRepeat = errors.New("the link was detached, and an at-most-once message is not sent again")
	errNotKept  = errors.New("a message was handed back, neither accepted nor rejected")
	errNotAMQP  = errors.New("the server does not speak AMQP 1.0")
)

// socket stops the frames that the SDK would mishandle, and ends its link when it fails.
type socket struct {
	net.Conn
	link   *link
	unread []byte
}

func (s *socket) Read(p []byte) (n int, err error) {
	if len(s.unread) == 0 {
		if s.unread, err = s.readFrame(); err != nil {
			s.link.cut()
			return 0, err
		}
	}
	n = copy(p, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

func (s *socket) readFrame() ([]byte, error) {
	frame := make([]byte, frameHeader)
	if _, err := io.ReadFull(s.Conn, frame); err != nil {
		return nil, err
	}
	if bytes.HasPrefix(frame, []byte("AMQP")) {
		return frame, nil
	}
	size := binary.BigEndian.Uint32(frame)
	if size < frameHeader || size > largestFrame {
		return nil, errNotAMQP
	}
	body := make([]byte, size-frameHeader)
	if _, err := io.ReadFull(s.Conn, body); err != nil {
		return nil, err
	}
	// The SDK would report these outcomes as success. A chance match costs only a duplicate.
	if bytes.HasPrefix(body, []byte(disposition)) && (bytes.Contains(body, []byte(released)) || bytes.Contains(body, []byte(modified))) {
		return nil, errNotKept
	}
	switch string(body[:min(len(body), len(detach))]) {
	case detach, end, closing:
		if bytes.Contains(body, []byte(failure)) {
			s.link.ended.Store(true)
		}
	}
	return slices.Concat(frame, body), nil
}

// Write gets one whole frame at a time.
func (s *socket) Write(frame []byte) (int, error) {
	if s.link.sealed.Load() && len(frame) > frameHeader && bytes.HasPrefix(frame[frameHeader:], []byte(attach)) {
		s.link.cut()
		return 0, errNoRepeat
	}
	return s.Conn.Write(frame)
}
