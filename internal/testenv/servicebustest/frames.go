package servicebustest

import (
	"encoding/binary"
	"io"
	"slices"
)

// As much of AMQP 1.0's encoding as the peer needs. A value stays in its encoded form.

const (
	frameOpen, frameBegin, frameAttach, frameFlow = 0x10, 0x11, 0x12, 0x13
	frameTransfer, frameDisposition               = 0x14, 0x15
	frameDetach, frameEnd, frameClose             = 0x16, 0x17, 0x18
	saslMechanisms, saslInit, saslOutcome         = 0x40, 0x41, 0x44
	typeError, typeAccepted, typeRejected         = 0x1d, 0x24, 0x25
)

var null, yes, no = []byte{0x40}, []byte{0x41}, []byte{0x42}

func uint32Of(n int) []byte { return binary.BigEndian.AppendUint32([]byte{0x70}, uint32(n)) }
func uint64Of(n int) []byte { return binary.BigEndian.AppendUint64([]byte{0x80}, uint64(n)) }
func short(code byte, text string) []byte {
	return append([]byte{code, byte(len(text))}, text...)
}
func symbol(text string) []byte { return short(0xa3, text) }

func described(code byte, fields ...[]byte) []byte {
	body := slices.Concat(fields...)
	return slices.Concat([]byte{0, 0x53, code, 0xd0}, uint32Of(len(body) + 4)[1:], uint32Of(len(fields))[1:], body)
}

// width returns the length of the value that starts b.
func width(b []byte) int {
	switch kind := b[0] >> 4; kind {
	case 0:
		descriptor := 1 + width(b[1:])
		return descriptor + width(b[descriptor:])
	case 0xa, 0xc, 0xe:
		return 2 + int(b[1])
	case 0xb, 0xd, 0xf:
		return 5 + int(binary.BigEndian.Uint32(b[1:]))
	default:
		return 1 + []int{0, 1, 2, 4, 8, 16}[kind-4]
	}
}

// fieldsOf splits a described list, and fills it up with nulls.
func fieldsOf(value []byte) (fields [][]byte) {
	for rest := value[3+map[byte]int{0x45: 1, 0xc0: 3, 0xd0: 9}[value[3]]:]; len(rest) > 0; rest = rest[width(rest):] {
		fields = append(fields, rest[:width(rest)])
	}
	return append(fields, slices.Repeat([][]byte{null}, 14)...)
}

func number(value []byte) (n int) {
	for _, b := range value[1:] {
		n = n<<8 | int(b)
	}
	return n
}

func isTrue(value []byte) bool { return value[0] == yes[0] || number(value) == 1 }

// addressOf takes a source or a target.
func addressOf(terminus []byte) string { return string(fieldsOf(terminus)[0][2:]) }

type frame struct {
	channel uint16
	code    byte // zero for a heartbeat
	fields  [][]byte
	payload []byte
}

func readFrame(r io.Reader) (f frame, err error) {
	header := make([]byte, 8)
	if _, err := io.ReadFull(r, header); err != nil {
		return f, err
	}
	if string(header[:4]) == "AMQP" {
		return frame{payload: header}, nil
	}
	body := make([]byte, binary.BigEndian.Uint32(header)-8)
	if _, err := io.ReadFull(r, body); err != nil || len(body) == 0 {
		return f, err
	}
	return frame{binary.BigEndian.Uint16(header[6:]), body[2], fieldsOf(body[:width(body)]), body[width(body):]}, nil
}

func writeFrame(w io.Writer, channel uint16, parts ...[]byte) {
	body, kind := slices.Concat(parts...), byte(0)
	if body[2] >= saslMechanisms {
		kind = 1
	}
	_, _ = w.Write(slices.Concat(uint32Of(len(body) + 8)[1:], []byte{2, kind, byte(channel >> 8), byte(channel)}, body))
}
