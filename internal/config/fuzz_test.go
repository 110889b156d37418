package config

import (
	"fmt"
	"net"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// parseAll gives one text to every variable of the sample, as Load would.
func parseAll(t *testing.T, text string) (s *sample, accepted map[string]bool) {
	s, accepted = &sample{}, map[string]bool{}
	for _, f := range fields(s) {
		require.NoError(t, f.base().Decode(text))
		err := load(f)
		accepted[strings.TrimPrefix(f.base().Name(), "RELAY_")] = err == nil
		if err != nil {
			require.ErrorContains(t, err, f.base().Name())
			require.NotContains(t, err.Error(), "@", "a URL with a password may have been quoted")
			require.NotContains(t, err.Error(), "\n", "each mistake takes one line")
			require.Less(t, len(err.Error()), 1200)
		}
	}
	return s, accepted
}

func FuzzValues(f *testing.F) {
	for _, seed := range []string{
		"", "4", "5,000", "1_000", "-1", "1.5MB", "1,5MB", "512 kib", "16EiB", "1h 30min", "6M", "999999999d", "Forever", "Off",
		"SCRAM_SHA_256", `"a", 'b',`, `" x "`, "[::1]:0", "9464", "eu # x", "amqp://u:p@host", "\xff\r\n",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s, accepted := parseAll(t, text)
		within := func(name string, value, least, most int64) {
			require.True(t, !accepted[name] || least <= value && value <= most, "%s is %d", name, value)
		}
		within("COUNT", int64(s.Count.Value), 1, 5000)
		within("BYTES", int64(s.Bytes.Value), 1<<10, 1<<30)
		within("LABEL", int64(len(s.Label.Value)), 0, 8)
		if s.Keep.Word == "" {
			within("KEEP", int64(s.Keep.Value), int64(time.Millisecond), int64(30*24*time.Hour))
		}
		if s.Addr.Value != "" {
			_, _, err := net.SplitHostPort(s.Addr.Value)
			require.NoError(t, err)
		}
		for _, item := range s.Hosts.Value {
			require.True(t, item != "" && item == strings.TrimSpace(item) && !strings.Contains(item, ","), "%q", item)
		}

		// What an env file leaves around a value changes nothing.
		forms := []string{" " + text + "\r"}
		if !strings.ContainsAny(text, `"'`) {
			forms = append(forms, `"`+text+`"`, `' `+text+" '\r")
		}
		for _, form := range forms {
			again, acceptedAgain := parseAll(t, form)
			require.Equal(t, accepted, acceptedAgain)
			require.Equal(t, s.values(), again.values())
		}
	})
}

// A duration that is misread as shorter makes retention delete rows too soon.
func FuzzDurationsAddUp(f *testing.F) {
	f.Add(uint32(7), uint32(0), uint8(0), uint8(1))
	f.Add(uint32(1), uint32(30), uint8(5), uint8(7))
	f.Add(uint32(30501), uint32(1<<31), uint8(2), uint8(3)) // wraps around in 64 bits
	const day = 24 * time.Hour
	units := []struct {
		name   string
		length time.Duration
	}{
		{"d", day}, {" Days ", day}, {"w", 7 * day}, {" weeks", 7 * day}, {"H", time.Hour}, {" hour ", time.Hour},
		{"m", time.Minute}, {"mins", time.Minute}, {" sec", time.Second}, {"ms", time.Millisecond},
	}
	f.Fuzz(func(t *testing.T, a, b uint32, unitA, unitB uint8) {
		first, second := units[int(unitA)%len(units)], units[int(unitB)%len(units)]
		want := float64(a)*float64(first.length) + float64(b)*float64(second.length)
		got, ok := parseDuration(fmt.Sprintf("%d%s%d%s", a, first.name, b, second.name))
		if ok || want < 1<<62 {
			require.True(t, ok)
			require.InDelta(t, want, float64(got), want/1e12)
		}
	})
}

// A password that was not percent-encoded must not pass for something that errors name.
func FuzzDatabasePasswordsStaySecret(f *testing.F) {
	for _, seed := range []string{"", "@", "/", "?", "#", "%zz", ",", ":", " ", "@x/", "/x?y=", "?user=", "'"} {
		f.Add("12", seed)
	}
	f.Fuzz(func(t *testing.T, start, middle string) {
		password := start + middle + "hunter2"
		parse := func(login string) (string, error) {
			s := Secret{variable{text: "postgres://" + login + "@127.0.0.1/db"}}
			_, conn, err := s.Postgres()
			if err != nil {
				return "", err
			}
			shown := fmt.Sprint(conn.Host, conn.User, conn.Database, conn.RuntimeParams)
			for _, fallback := range conn.Fallbacks {
				shown += fallback.Host
			}
			require.NotContains(t, shown, "hunter2")
			return conn.Password, nil
		}
		if _, err := parse("u:" + password); err != nil {
			require.NotContains(t, err.Error(), "hunter2")
		}
		if !strings.Contains(password, "\x00") {
			got, err := parse(url.UserPassword("u", password).String())
			require.NoError(t, err)
			require.Equal(t, password, got)
		}
	})
}
