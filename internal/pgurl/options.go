package pgurl

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

var tlsVersions = map[string]uint16{"tlsv1": tls.VersionTLS10, "tlsv1.1": tls.VersionTLS11, "tlsv1.2": tls.VersionTLS12, "tlsv1.3": tls.VersionTLS13}

// variables stand in for absent options, as in libpq. pgx reads the others itself.
var variables = map[string]string{
	"hostaddr": "PGHOSTADDR", "gssencmode": "PGGSSENCMODE", "requirepeer": "PGREQUIREPEER", "sslcrl": "PGSSLCRL", "sslcrldir": "PGSSLCRLDIR",
	"ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION", "ssl_max_protocol_version": "PGSSLMAXPROTOCOLVERSION",
}

// option returns an option's value, and its name for an error.
func option(conn *pgconn.Config, name string) (value, label string) {
	value, given := conn.RuntimeParams[name]
	if variable, has := variables[name]; has && !given {
		value, name = os.Getenv(variable), name+" from "+variable
	}
	return strings.TrimSpace(value), name
}

// applyOptions takes those of libpq's options that pgx does not know, and would send to the server as settings.
func applyOptions(conn *pgconn.Config) error {
	dialer := &net.Dialer{Timeout: conn.ConnectTimeout, KeepAliveConfig: net.KeepAliveConfig{Enable: true}}
	names := maps.Clone(variables)
	maps.Copy(names, conn.RuntimeParams)
	for _, name := range slices.Sorted(maps.Keys(names)) {
		apply := optionFor(name, conn, dialer)
		if apply == nil {
			continue
		}
		value, label := option(conn, name)
		delete(conn.RuntimeParams, name)
		if value == "" {
			continue
		}
		if err := apply(value); err != nil {
			return fmt.Errorf("has the option %s, which %w", label, err)
		}
	}
	conn.DialFunc = dialer.DialContext
	return nil
}

// optionFor returns nil for a name that is not libpq's.
func optionFor(name string, conn *pgconn.Config, dialer *net.Dialer) func(string) error {
	switch name {
	case "keepalives":
		return number(func(n int) {
			if n == 0 {
				dialer.KeepAlive, dialer.KeepAliveConfig.Enable = -1, false
			}
		})
	case "keepalives_idle":
		return number(func(n int) { dialer.KeepAliveConfig.Idle = time.Duration(n) * time.Second })
	case "keepalives_interval":
		return number(func(n int) { dialer.KeepAliveConfig.Interval = time.Duration(n) * time.Second })
	case "keepalives_count":
		return number(func(n int) { dialer.KeepAliveConfig.Count = n })
	case "tcp_user_timeout":
		return number(func(n int) { limitUnacknowledged(dialer, n) })
	case "hostaddr":
		return func(list string) error { return pinAddresses(conn, strings.Split(list, ",")) }
	case "ssl_min_protocol_version":
		return tlsVersion(conn, func(c *tls.Config, version uint16) { c.MinVersion = version })
	case "ssl_max_protocol_version":
		return tlsVersion(conn, func(c *tls.Config, version uint16) { c.MaxVersion = version })
	case "fallback_application_name", "load_balance_hosts", "sslcompression", "sslkeylogfile", "gsslib", "gssdelegation":
		return func(string) error { return nil } // nothing's safety rests on these
	case "gssencmode":
		return only("disable", "prefer")
	case "requiressl", "replication":
		return only("0", "false", "off", "no")
	case "sslcrl", "sslcrldir", "requirepeer", "scram_client_key", "scram_server_key",
		"oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope":
		return only()
	}
	return nil
}

func only(harmless ...string) func(string) error {
	return func(value string) error {
		if slices.Contains(harmless, strings.ToLower(value)) {
			return nil
		}
		return errors.New("the relay cannot honour, and will not ignore")
	}
}

func number(set func(int)) func(string) error {
	return func(value string) error {
		n, err := strconv.ParseInt(value, 10, 32)
		if err != nil {
			return errors.New("must be a whole number")
		}
		set(max(0, int(n)))
		return nil
	}
}

func tlsVersion(conn *pgconn.Config, set func(*tls.Config, uint16)) func(string) error {
	return func(value string) error {
		version, known := tlsVersions[strings.ToLower(value)]
		if !known {
			return errors.New("must be TLSv1, TLSv1.1, TLSv1.2 or TLSv1.3")
		}
		for _, host := range hosts(conn) {
			if host.TLSConfig != nil {
				set(host.TLSConfig, version)
			}
		}
		return nil
	}
}

func hosts(conn *pgconn.Config) []*pgconn.FallbackConfig {
	return append([]*pgconn.FallbackConfig{{Host: conn.Host, Port: conn.Port, TLSConfig: conn.TLSConfig}}, conn.Fallbacks...)
}

// pinAddresses leaves the hosts' names for TLS to verify, and looks none of them up.
func pinAddresses(conn *pgconn.Config, addresses []string) error {
	// A host is there twice if it is tried with and without TLS.
	named := slices.CompactFunc(hosts(conn), func(a, b *pgconn.FallbackConfig) bool { return a.Host == b.Host && a.Port == b.Port })
	pinned := map[string][]string{}
	for i, address := range addresses {
		if net.ParseIP(address) == nil || (len(named) > 1 && len(named) != len(addresses)) {
			return errors.New("must be one IP address for each host")
		}
		host := named[min(i, len(named)-1)].Host
		pinned[host] = append(pinned[host], address)
	}
	conn.LookupFunc = func(_ context.Context, host string) ([]string, error) { return pinned[host], nil }
	return nil
}
