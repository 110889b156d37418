// Package deploy_test checks what deploy/check.sh builds, and runs under it.
package deploy_test

import (
	"debug/elf"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

var (
	deb      = flag.String("deb", "", "the package to install and run")
	promtool = flag.String("promtool", "", "the program that parses the dashboard's queries")
)

func TestMain(m *testing.M) { testenv.Main(m) }

func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s\n%s", cmd, out)
	return string(out)
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(content)
}

func TestTheDashboardsQueriesParse(t *testing.T) {
	if *promtool == "" {
		t.Skip("deploy/check.sh runs this")
	}
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	require.NoError(t, json.Unmarshal([]byte(read(t, "grafana/dashboard.json")), &dashboard))
	require.NotEmpty(t, dashboard.Panels)
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for i, panel := range dashboard.Panels {
		require.NotEmpty(t, panel.Targets)
		for j, target := range panel.Targets {
			rules += fmt.Sprintf("  - {record: panel_%d_%d, expr: %q}\n", i, j, strings.ReplaceAll(target.Expr, "$__rate_interval", "1m"))
		}
	}
	file := filepath.Join(t.TempDir(), "rules.yml")
	require.NoError(t, os.WriteFile(file, []byte(rules), 0o600))
	output(t, exec.Command(*promtool, "check", "rules", file))
}

// The package goes into a folder of its own. The test then does systemd's
// part: it runs the unit's command with the unit's file of variables.
func TestTheInstalledPackageRelaysARow(t *testing.T) {
	if *deb == "" {
		t.Skip("deploy/check.sh runs this")
	}
	workspace, err := testenv.NewWorkspace("deb")
	require.NoError(t, err)
	defer workspace.Close()
	root := workspace.Dir()
	require.NoError(t, os.MkdirAll(root+"/var/lib/dpkg", 0o755))
	dpkg := func(args ...string) {
		output(t, exec.Command("dpkg", append([]string{"--root=" + root, "--log=" + root + "/dpkg.log",
			"--force-not-root,script-chrootless,bad-path"}, args...)...))
	}
	dpkg("--install", *deb)

	unit := read(t, root+"/usr/lib/systemd/system/outbox-relay.service")
	unit = regexp.MustCompile(`(?m)^(ExecStart|EnvironmentFile)=`).ReplaceAllString(unit, "${0}"+root)
	setting := func(name string) string {
		return regexp.MustCompile(`(?m)^` + name + `=(.*)`).FindStringSubmatch(unit)[1]
	}
	require.NoError(t, os.WriteFile(root+"/outbox-relay.service", []byte(unit), 0o644))
	// It only warns of a setting that it does not know.
	require.NotContains(t, output(t, exec.Command("systemd-analyze", "verify", root+"/outbox-relay.service")), "outbox-relay")

	relay := strings.Fields(setting("ExecStart"))[0]
	binary, err := elf.Open(relay)
	require.NoError(t, err)
	defer binary.Close()
	for _, segment := range binary.Progs {
		require.NotContains(t, []elf.ProgType{elf.PT_INTERP, elf.PT_DYNAMIC}, segment.Type, "the binary must be static")
	}
	require.Contains(t, output(t, exec.Command(relay, "version")), "SNAPSHOT")

	database, broker := testenv.SharedPostgres(t).NewDatabase(t), testenv.SharedRabbitMQ(t).NewVhost(t)
	variables := setting("EnvironmentFile")
	info, err := os.Stat(variables)
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o600), info.Mode())
	edited := read(t, variables)
	for name, value := range map[string]string{
		"RELAY_DATABASE_URL": database, "RELAY_SINK": "rabbitmq", "RELAY_RABBITMQ_URL": broker, "RELAY_HTTP_ADDR": "127.0.0.1:0",
	} {
		line := regexp.MustCompile(`(?m)^#` + name + `=.*`).FindString(edited)
		require.NotEmpty(t, line, name)
		edited = strings.Replace(edited, line, fmt.Sprintf("%s='%s'", name, value), 1)
	}
	require.NoError(t, os.WriteFile(variables, []byte(edited), 0o600))
	dpkg("--install", *deb)
	require.Equal(t, edited, read(t, variables), "an upgrade must keep the settings")
	configured := func(command string) *exec.Cmd {
		cmd := exec.Command("/bin/sh", "-ac", ". "+variables+"; exec "+command)
		cmd.Env = []string{}
		return cmd
	}

	deliveries := subscribe(t, broker)
	output(t, configured(relay+" migrate"))
	require.Contains(t, output(t, configured(relay+" doctor")), "0 failures")
	service, err := workspace.Spawn("relay", configured(setting("ExecStart")))
	require.NoError(t, err)
	conn, err := pgx.Connect(t.Context(), database)
	require.NoError(t, err)
	defer func() { _ = conn.Close(t.Context()) }()
	var id, status string
	require.NoError(t, conn.QueryRow(t.Context(), `SELECT outbox.enqueue('orders', 'packaged')::text`).Scan(&id))
	select {
	case d := <-deliveries:
		require.Equal(t, id+" packaged", d.MessageId+" "+string(d.Body))
	case <-time.After(time.Minute):
		t.Fatal("the message did not arrive:\n", service.Log())
	}
	require.NoError(t, service.Stop(syscall.SIGTERM))
	require.NoError(t, service.Wait(t.Context()))
	require.NoError(t, conn.QueryRow(t.Context(), `SELECT status FROM outbox.messages`).Scan(&status))
	require.Equal(t, "sent", status)

	dpkg("--purge", "outbox-relay")
	require.NoFileExists(t, relay)
	require.NoFileExists(t, variables)
}

func subscribe(t *testing.T, url string) <-chan amqp.Delivery {
	conn, err := amqp.Dial(url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	channel, err := conn.Channel()
	require.NoError(t, err)
	require.NoError(t, channel.ExchangeDeclare("outbox", "topic", true, false, false, false, nil))
	_, err = channel.QueueDeclare("orders", true, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, channel.QueueBind("orders", "orders", "outbox", false, nil))
	deliveries, err := channel.Consume("orders", "", true, false, false, false, nil)
	require.NoError(t, err)
	return deliveries
}
