package testenv

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
)

// Redis is a Redis server without a password, which writes each change to disk
// before it answers.
type Redis struct{ server }

var sharedRedis = shared(StartRedis, "appendfsync no")

// SharedRedis returns the test binary's own server. A test that stops, kills or
// flushes a server starts another with StartRedis.
func SharedRedis(t testing.TB) *Redis {
	t.Helper()
	return sharedRedis(t)
}

// StartRedis starts a new server, with confLines at the end of its redis.conf.
func StartRedis(ctx context.Context, confLines ...string) (*Redis, error) {
	return startRedis(ctx, confLines)
}

// StartSentinel starts a Sentinel that watches the server under the name "main", and decides alone.
func StartSentinel(ctx context.Context, watched *Redis) (*Redis, error) {
	return startRedis(ctx, []string{
		fmt.Sprintf("sentinel monitor main 127.0.0.1 %d 1", watched.port), "sentinel down-after-milliseconds main 2000", "sentinel failover-timeout main 5000",
	}, "--sentinel")
}

func startRedis(ctx context.Context, confLines []string, args ...string) (*Redis, error) {
	r := &Redis{}
	err := r.launch(ctx, "redis", func(context.Context) error {
		conf := r.workspace.path("redis.conf")
		lines := append([]string{"bind 127.0.0.1", "port " + strconv.Itoa(r.port), `save ""`, "appendonly yes", "appendfsync always"}, confLines...)
		r.command = func() *exec.Cmd { return exec.Command(redisProgram.find(), append([]string{conf}, args...)...) }
		r.probe = r.ping
		return os.WriteFile(conf, []byte(strings.Join(lines, "\n")+"\n"), 0o600)
	})
	if err != nil {
		return nil, err
	}
	return r, nil
}

// ping uses no client library, which every test binary would have to compile.
func (r *Redis) ping(ctx context.Context) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", r.Addr())
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if _, err := conn.Write([]byte("PING\r\n")); err != nil {
		return err
	}
	answer, err := bufio.NewReader(conn).ReadString('\n')
	if err == nil && answer != "+PONG\r\n" {
		return fmt.Errorf("PING got %q", answer)
	}
	return err
}
