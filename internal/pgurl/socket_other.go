//go:build !linux

package pgurl

import "net"

// As in libpq, tcp_user_timeout has no effect where the system lacks it.
func limitUnacknowledged(*net.Dialer, int) {}
