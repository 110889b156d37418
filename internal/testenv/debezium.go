package testenv

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/outboxrelay/outbox-relay/internal/wait"
)

const debeziumVersion = "3.7.1.Final"

//go:embed debezium-pom.xml
var debeziumPOM string

// Debezium is Debezium's outbox event router on Kafka Connect standalone.
type Debezium struct {
	server
	postgres *Postgres
	slot     string
}

// StartDebezium routes the rows that are inserted from now on into
// public.outbox of the database, and returns when it is streaming. Postgres
// needs wal_level=logical, and the table and its topics must exist.
//
// The router has its own defaults. Keys and values go out as plain strings.
// Each property has the form name=value and replaces the connector's setting,
// as in table.include.list=shop.events or transforms.outbox.route.by.field=kind.
func StartDebezium(ctx context.Context, postgres *Postgres, database string, kafka *Kafka, properties ...string) (_ *Debezium, err error) {
	jars, err := installDebezium(ctx)
	if err != nil {
		return nil, fmt.Errorf("install Debezium: %w", err)
	}
	d := &Debezium{postgres: postgres, slot: uniqueName("debezium")}
	d.name, d.stopSignal = "debezium", syscall.SIGTERM
	if d.port, err = FreePort(); err != nil {
		return nil, err
	}
	if d.workspace, err = NewWorkspace(d.name); err != nil {
		return nil, err
	}
	d.command = func() *exec.Cmd {
		return exec.Command(javaProgram.find(),
			"-Xms256m", "-Xmx2g", "-XX:+UseG1GC", // as Kafka's connect-standalone.sh has them
			"-XX:-UsePerfData", "-Djava.io.tmpdir="+d.Dir(), // no files outside the folder
			"-Djava.net.preferIPv4Stack=true", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
			"-cp", filepath.Join(jars, "*"), "org.apache.kafka.connect.cli.ConnectStandalone",
			"worker.properties", "connector.properties")
	}
	d.probe = func(ctx context.Context) error { return d.streaming(ctx, true) }
	if err = errors.Join(
		d.workspace.writeLines("worker.properties", d.workerProperties(kafka)...),
		d.workspace.writeLines("connector.properties", append(d.connectorProperties(database), properties...)...),
	); err == nil {
		err = d.Start(ctx)
	}
	if err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

func (d *Debezium) workerProperties(kafka *Kafka) []string {
	return []string{
		"bootstrap.servers=" + kafka.Addr(),
		"listeners=http://" + d.Addr(),
		"key.converter=org.apache.kafka.connect.storage.StringConverter",
		"value.converter=org.apache.kafka.connect.storage.StringConverter",
		"offset.storage.file.filename=offsets",
		"plugin.discovery=service_load", // the default also scans every class, for many seconds
	}
}

func (d *Debezium) connectorProperties(database string) []string {
	return []string{
		"name=outbox",
		"connector.class=io.debezium.connector.postgresql.PostgresConnector",
		"database.hostname=127.0.0.1",
		"database.port=" + strconv.Itoa(d.postgres.port),
		"database.user=postgres",
		"database.dbname=" + database,
		"plugin.name=pgoutput",
		"slot.name=" + d.slot,
		"publication.name=" + d.slot,
		"publication.autocreate.mode=filtered",
		"snapshot.mode=no_data",
		"topic.prefix=" + d.slot,
		"table.include.list=public.outbox",
		"tombstones.on.delete=false",
		"transforms=outbox",
		"transforms.outbox.type=io.debezium.transforms.outbox.EventRouter",
	}
}

// Pause stops the connector and leaves Java running, with its compiled code.
func (d *Debezium) Pause(ctx context.Context) error { return d.turn(ctx, "stop", false) }

// Resume undoes Pause, and returns when the connector is streaming again.
func (d *Debezium) Resume(ctx context.Context) error { return d.turn(ctx, "resume", true) }

func (d *Debezium) turn(ctx context.Context, action string, streaming bool) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPut, "http://"+d.Addr()+"/connectors/outbox/"+action, nil)
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode >= http.StatusMultipleChoices {
		answer, _ := io.ReadAll(response.Body)
		return fmt.Errorf("%s Debezium: %s: %s", action, response.Status, answer)
	}
	for {
		if err = d.streaming(ctx, streaming); err == nil {
			return nil
		}
		if wait.For(ctx, 50*time.Millisecond) != nil {
			return d.current().explain(fmt.Errorf("%s: %w", action, err))
		}
	}
}

// streaming returns nil if the slot is being read, or is not, as wanted. A slot
// is also active while it is made, when a new row could still be missed.
func (d *Debezium) streaming(ctx context.Context, want bool) error {
	conn, err := pgx.Connect(ctx, d.postgres.URL("postgres"))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()
	var got bool
	err = conn.QueryRow(ctx, `
		SELECT EXISTS (
			SELECT FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid
			WHERE slot_name = $1 AND state IN ('catchup', 'streaming'))`, d.slot).Scan(&got)
	if err == nil && got != want {
		err = fmt.Errorf("streaming from the slot %s is %t", d.slot, got)
	}
	return err
}

// Close ends Debezium and drops its slot, which would keep the server's WAL for ever.
func (d *Debezium) Close() {
	d.server.Close()
	// This fails only if Postgres has gone first, and the slot with it.
	_ = d.postgres.Exec(context.Background(), "postgres", strings.ReplaceAll(`
		SELECT pg_terminate_backend(active_pid, 60000) FROM pg_replication_slots WHERE slot_name = 'SLOT';
		SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = 'SLOT'`, "SLOT", d.slot))
}

// installDebezium returns the folder of its jars, and of Kafka Connect's.
func installDebezium(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, installPatience)
	defer cancel()
	cache, err := cacheDir()
	if err != nil {
		return "", err
	}
	if err := installPrograms(ctx, pgrepProgram, javaProgram, mavenProgram); err != nil {
		return "", err
	}
	jars := filepath.Join(cache, "debezium-"+debeziumVersion+"-connect-"+kafkaVersion)
	downloaded := func() bool {
		_, err := os.Stat(jars)
		return err == nil
	}
	return jars, unless(ctx, downloaded, func() error {
		notice("downloading Debezium %s and Kafka Connect with Maven into %s", debeziumVersion, jars)
		// Only a whole download is moved into place.
		scratch, err := os.MkdirTemp(cache, "debezium-partial-")
		if err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(scratch) }()
		if err := os.WriteFile(filepath.Join(scratch, "pom.xml"), []byte(debeziumPOM), 0o644); err != nil {
			return err
		}
		mvn := exec.CommandContext(ctx, mavenProgram.find(), "--batch-mode", "--quiet", "dependency:copy-dependencies",
			"-Dkafka.version="+kafkaVersion, "-Ddebezium.version="+debeziumVersion,
			"-DoutputDirectory=jars", "-Dmaven.repo.local="+filepath.Join(scratch, "repository"))
		mvn.Dir = scratch
		if _, err := output(mvn); err != nil {
			return err
		}
		return os.Rename(filepath.Join(scratch, "jars"), jars)
	})
}
