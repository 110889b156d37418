package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
)

const (
	nameRelay      = "relay"
	nameDeleting   = "relay-deleting"
	nameLimit      = "limit"
	nameLimitOfOne = "limit-1-connection"
	nameWatermill  = "watermill"
	nameDebezium   = "debezium"
	nameSnappy     = "debezium-snappy"
	namePlain      = "plain-table"
	nameNoOutbox   = "no-outbox"
	nameThree      = "3-relays"
	nameDualWrite  = "dual-write"
	nameNormal     = "normal"
	nameNoTrigger  = "no-doorbell"
	nameDoorbell   = "doorbell"
	nameSnapshot   = "old-snapshot"
	nameOpenWriter = "open-writer"
	nameTenfold    = "ten-times"
	nameRetained   = "retained"
)

// scenario is contenders that take turns at one job. The first is the reference for the others.
type scenario struct {
	name, about string
	broker      brokerKind
	far         bool // with the added delay
	headline    metric
	contenders  []contender
	once        []string // contenders that take part in the first round only
}

func (o options) scaled(n int) int { return max(2, int(float64(n)*o.scale)) }

func (o options) passingRows() int { return o.scaled(o.snapshotRows) }

func (o options) unroutedRows() int {
	if o.quick {
		return o.scaled(10_000)
	}
	return o.scaled(100_000)
}

func (o options) retainedCount() int {
	if o.quick {
		return o.scaled(500_000)
	}
	return o.scaled(5_000_000)
}

// scenarios lists first those that the targets need, which are all that -quick runs.
func (o options) scenarios() []scenario {
	if o.tenants.run {
		return o.tenants.scenarios()
	}
	rabbit, kafka := messages(o.scaled(onRabbitMQ.backlog())), messages(o.scaled(onKafka.backlog()))
	watermill := messages(o.scaled(1500))
	live, writes := o.scaled(3000), o.scaled(20_000)
	// A full run's idle window is long enough to hold a turn of retention.
	seconds, idleSeconds, table := o.scaled(7), o.scaled(35), kafka
	steady, unrouted, inserts := o.scaled(4000), o.unroutedRows(), o.scaled(3000)
	if o.quick {
		seconds, idleSeconds, table = o.scaled(5), o.scaled(5), messages(kafka.count/2)
	}
	idleWindow := time.Duration(idleSeconds) * time.Second

	all := []scenario{
		{
			name: "insert", headline: preparedCount,
			about: "What one single-row insert, in a transaction of its own, costs the writer's backend",
			contenders: []contender{
				insertCost(namePlain, "plain_outbox", inserts),
				insertCost(nameRelay, "outbox.messages", inserts),
				released(insertCost(nameRelay, "outbox.messages", inserts)),
			},
		},
		drainScenario(onRabbitMQ, "drain", rabbit, limit(rabbit, 1), deletingDrain(rabbit), watermillDrain(watermill)),
		drainScenario(onRabbitMQ, "one-key", messages(o.scaled(1000)).keyed(1)),
		drainScenario(onRabbitMQ, "100-keys", messages(o.scaled(10_000)).keyed(100), limit(messages(o.scaled(10_000)).keyed(100), 1)),
		{
			name: "rabbitmq-hot-key", broker: onRabbitMQ, headline: slowdown,
			about:      fmt.Sprintf("1,000 messages a second over %d keys, alone and then beside one key with a backlog", keysBesideHot),
			contenders: []contender{hotKey(live, 1000), released(hotKey(live, 1000))},
		},
		liveScenario(onRabbitMQ, "live-slow", seconds, 1),
		liveScenario(onRabbitMQ, "live-fast", live, 1000),
		{
			name: "rabbitmq-idle", broker: onRabbitMQ, headline: idleCPU,
			about: fmt.Sprintf("An empty outbox for %s", idleWindow), contenders: []contender{idle(idleWindow)},
		},
		{
			name: "rabbitmq-retries", broker: onRabbitMQ, headline: walGrowth,
			about:      fmt.Sprintf("%s rows with no binding, through all %d attempts", comma(unrouted), defaultAttempts),
			contenders: []contender{retriesToTheEnd(unrouted)},
		},
		drainScenario(onKafka, "drain", kafka, limit(kafka, 1), deletingDrain(kafka),
			debeziumDrain(nameDebezium, kafka), debeziumDrain(nameSnappy, kafka, debeziumSnappy)),
		{
			name: "kafka-postgres-cpu", broker: onKafka, headline: corePoints,
			about: fmt.Sprintf("Postgres's CPU for %s commits at %s a second, with the deletes and vacuum of their messages", comma(steady), comma(costRate)),
			contenders: []contender{
				noOutbox(steady),
				relayCost(nameRelay, steady, 1), released(relayCost(nameRelay, steady, 1)),
				relayCost(nameThree, steady, 3), released(relayCost(nameThree, steady, 3)),
				debeziumCost(steady),
			},
		},
		relaysScenario(onKafka, kafka),
		liveScenario(onKafka, "live-fast", live, 1000, debeziumLive(live, 1000)),
		liveScenario(onKafka, "live-slow", seconds, 1),
		transactionalDrains(kafka),
		transactionalLive("live-fast", live, 1000),
		transactionalLive("live-slow", seconds, 1),
		{
			name: "kafka-doorbell", broker: onKafka, headline: commitRate,
			about:      fmt.Sprintf("The doorbell's cost alone: %d writers make %s commits at full speed to the same table, with and without that trigger", writerCount, comma(writes)),
			contenders: []contender{commits(nameNoTrigger, writes, false), commits(nameDoorbell, writes, true)},
		},
		{
			name: "kafka-open-transaction", broker: onKafka, headline: rate,
			about: fmt.Sprintf("A drain, writers at full speed, and 1,000 messages a second, after %s rows have passed an open transaction", comma(o.passingRows())),
			contenders: []contender{
				o.besideOpenTransaction(nameNormal, ""),
				o.besideOpenTransaction(nameSnapshot, holdSnapshot),
				o.besideOpenTransaction(nameOpenWriter, holdEnqueue),
			},
		},
		{
			name: "kafka-large-table", broker: onKafka, headline: rate,
			about: fmt.Sprintf("A backlog of %s, ten times that, and the first beside %s retained rows with retention running",
				comma(table.count), comma(o.retainedCount())),
			contenders: []contender{
				relayDrain(nameNormal, table, 1),
				relayDrain(nameTenfold, messages(10*table.count), 1),
				besideRetained(table, o.retainedCount()),
			},
		},
	}
	if o.quick {
		return all
	}
	outage := time.Duration(o.scaled(50)) * time.Second
	return slices.Concat(all, o.variations(onRabbitMQ, rabbit), o.variations(onKafka, kafka), []scenario{
		relaysScenario(onRabbitMQ, rabbit),
		{
			name: "rabbitmq-recovery", broker: onRabbitMQ, headline: recoverySeconds,
			about:      fmt.Sprintf("%s rows wait %s for a missing binding, which is then added", comma(unrouted), outage),
			contenders: []contender{recovery(unrouted, outage), released(recovery(unrouted, outage))},
		},
		drainScenario(onKafka, "one-key", messages(kafka.count/4).keyed(1)),
		drainScenario(onKafka, "100-keys", messages(kafka.count/2).keyed(100)),
	})
}

// variations change one thing each from the base case.
func (o options) variations(kind brokerKind, base workload) []scenario {
	live, large := messages(o.scaled(2000)), messages(o.scaled(200)).sized(256<<10)
	return []scenario{
		drainScenario(kind, "4kib", messages(max(2, base.count/6)).sized(4<<10)),
		drainScenario(kind, "256kib", large),
		{
			name: string(kind) + "-live-variations", broker: kind, headline: p99,
			about: fmt.Sprintf("From commit to arrival, for %s messages at 1,000 a second, with one thing changed", comma(live.count)),
			contenders: []contender{
				relayLive(nameNormal, live, 1000, 1),
				relayLive(nameThree, live, 1000, 3),
				released(relayLive(nameThree, live, 1000, 3)),
				relayLive(nameDeleting, live, 1000, 1, "RELAY_RETENTION=none"),
				relayLive("100-keys", live.keyed(100), 1000, 1),
				relayLive("one-key", live.keyed(1), 1000, 1),
				relayLive("4kib", live.sized(4<<10), 1000, 1),
			},
		},
		{
			name: string(kind) + "-live-256kib", broker: kind, headline: p99,
			about:      fmt.Sprintf("From commit to arrival, for %s messages of 256 KiB at 100 a second", comma(large.count)),
			contenders: []contender{relayLive(nameRelay, large, 100, 1)},
		},
		drainScenario(kind, "delay-drain", base).delayed(),
		liveScenario(kind, "delay-live", o.scaled(1500), 1000).delayed(),
	}
}

func drainScenario(kind brokerKind, name string, w workload, peers ...contender) scenario {
	return scenario{
		name: string(kind) + "-" + name, broker: kind, headline: rate, about: w.String(),
		contenders: append([]contender{limit(w, manyConnections), cleanedDrain(nameRelay, w), released(cleanedDrain(nameRelay, w))}, peers...),
	}
}

func relaysScenario(kind brokerKind, w workload) scenario {
	one, three := relayDrain(nameNormal, w, 1), relayDrain(nameThree, w, 3)
	return scenario{
		name: string(kind) + "-relays", broker: kind, headline: rate, about: w.String() + ", with one relay and with three",
		contenders: []contender{one, three, released(three)},
	}
}

func deletingDrain(w workload) contender {
	return cleanedDrain(nameDeleting, w, "RELAY_RETENTION=none")
}

func liveScenario(kind brokerKind, name string, count, perSecond int, peers ...contender) scenario {
	relay := relayLive(nameRelay, messages(count), perSecond, 1)
	return scenario{
		name: string(kind) + "-" + name, broker: kind, headline: p99,
		about:      fmt.Sprintf("From commit to arrival, for %s messages at %s a second", comma(count), comma(perSecond)),
		contenders: append([]contender{dualWrite(count, perSecond), relay, released(relay)}, peers...),
	}
}

func (s scenario) delayed() scenario {
	s.far = true
	s.about += fmt.Sprintf(", with %s added to each round trip", addedDelay)
	return s
}

func (w workload) String() string {
	keys := comma(w.keys) + " keys"
	if w.keys == 1 {
		keys = "one key"
	} else if w.count < w.keys {
		keys = "as many keys"
	}
	return fmt.Sprintf("A backlog of %s messages of %s over %s", comma(w.count), humanize.IBytes(uint64(w.size)), keys)
}

func comma(n int) string { return humanize.Comma(int64(n)) }
