package main

import (
	"fmt"
	"slices"
	"time"
)

// target is a bound on the median of a figure, or of its ratio to the references.
type target struct {
	scenario, about string
	metric          metric
	contender       string
	references      []string
	bound           bound
	// reduced says how this run was easier than the target asks, if it was.
	reduced string
}

type bound struct {
	text  string
	holds func(float64) bool
}

func atLeast(least float64) bound {
	return bound{fmt.Sprint("at least ", least), func(v float64) bool { return v >= least }}
}

func atMost(most float64) bound {
	return bound{fmt.Sprint("at most ", most), func(v float64) bool { return v <= most }}
}

func under(end float64) bound {
	return bound{fmt.Sprint("under ", end), func(v float64) bool { return v < end }}
}

var (
	limits    = []string{nameLimit, nameLimitOfOne}
	debeziums = []string{nameDebezium, nameSnappy}
	release   = []string{lastRelease}
)

// mainTargets are the ones that -main runs.
func mainTargets() []target {
	const byRelease = " ÷ " + lastRelease
	targets := []target{
		{"insert", "instructions, prepared" + byRelease, preparedCount, nameRelay, release, atMost(0.6), ""},
		{"insert", "instructions, unprepared" + byRelease, unpreparedCount, nameRelay, release, atMost(0.6), ""},
		{"kafka-postgres-cpu", "CPU that the outbox adds" + byRelease, addedPoints, nameRelay, release, atMost(0.5), ""},
		{"kafka-postgres-cpu", "CPU with three relays ÷ one", corePoints, nameThree, []string{nameRelay}, atMost(1.15), ""},
		{"kafka-drain", "rate ÷ the better Debezium", rate, nameRelay, debeziums, atLeast(1.2), ""},
		{"kafka-drain", "deleting: rate ÷ the better Debezium", rate, nameDeleting, debeziums, atLeast(2), ""},
		{"kafka-drain", "rate" + byRelease, rate, nameRelay, release, atLeast(1), ""},
		{"rabbitmq-drain", "rate ÷ the better limit", rate, nameRelay, limits, atLeast(0.75), ""},
		{"rabbitmq-drain", "rate" + byRelease, rate, nameRelay, release, atLeast(1), ""},
		{"rabbitmq-hot-key", "p99 of all other messages ÷ usual", slowdown, nameRelay, nil, atMost(3), ""},
	}
	for _, live := range []string{"rabbitmq-live-slow", "rabbitmq-live-fast", "kafka-live-slow", "kafka-live-fast"} {
		targets = append(targets,
			target{live, "p50" + byRelease, p50, nameRelay, release, atMost(1), ""},
			target{live, "p99" + byRelease, p99, nameRelay, release, atMost(1), ""})
	}
	return targets
}

// mainNeeds reports whether a main target names the contender, or is to be read beside it.
func mainNeeds(scenario, contender string) bool {
	return slices.ContainsFunc(mainTargets(), func(t target) bool {
		return t.scenario == scenario && (scenario == "insert" || scenario == "kafka-postgres-cpu" ||
			contender == t.contender || contender == lastRelease || slices.Contains(t.references, contender))
	})
}

func (o options) targets() []target {
	if o.main {
		return mainTargets()
	}
	if o.tenants.run {
		return o.tenants.targets()
	}
	var young, few, fewUnrouted string
	if o.snapshotAge < 10*time.Minute {
		young = fmt.Sprintf("%s rows passed, but not 10 minutes", comma(o.passingRows()))
	}
	if o.retainedCount() < 5_000_000 {
		few = comma(o.retainedCount()) + " rows, not 5 million"
	}
	if o.unroutedRows() < 100_000 {
		fewUnrouted = comma(o.unroutedRows()) + " rows, not 100,000"
	}
	normal := []string{nameNormal}
	return append(mainTargets(), []target{
		{"rabbitmq-retries", string(walGrowth), walGrowth, nameRelay, nil, under(5), fewUnrouted},
		{"kafka-transactions-drain", "rate ÷ without transactions", rate, nameTransactions, normal, atLeast(0.5), ""},
		{"kafka-drain", "memory ÷ Debezium", memory, nameRelay, []string{nameDebezium}, atMost(0.1), ""},
		{"kafka-relays", "three relays: rate ÷ " + lastRelease, rate, nameThree, []string{lastRelease + "-" + nameThree}, atLeast(1), ""},
		{"rabbitmq-one-key", "rate ÷ the limit", rate, nameRelay, []string{nameLimit}, atLeast(0.8), ""},
		{"rabbitmq-100-keys", "rate ÷ the better limit", rate, nameRelay, limits, atLeast(0.8), ""},
		{"kafka-doorbell", "commits with the doorbell ÷ without", commitRate, nameDoorbell, []string{nameNoTrigger}, atLeast(0.9), ""},
		{"kafka-open-transaction", "old snapshot: drain ÷ normal", rate, nameSnapshot, normal, atLeast(0.8), young},
		{"kafka-open-transaction", "old snapshot: live rate ÷ normal", liveRate, nameSnapshot, normal, atLeast(0.8), young},
		{"kafka-open-transaction", "old snapshot: p50 ÷ normal", p50, nameSnapshot, normal, atMost(1.25), young},
		{"kafka-open-transaction", "open writer: drain ÷ normal", rate, nameOpenWriter, normal, atLeast(0.8), young},
		{"kafka-open-transaction", "open writer: live rate ÷ normal", liveRate, nameOpenWriter, normal, atLeast(0.8), young},
		{"kafka-open-transaction", "open writer: p50 ÷ normal", p50, nameOpenWriter, normal, atMost(1.25), young},
		{"kafka-large-table", "ten times: rate ÷ normal", rate, nameTenfold, normal, atLeast(0.8), ""},
		{"kafka-large-table", "ten times: memory ÷ normal", memory, nameTenfold, normal, atMost(1.25), ""},
		{"kafka-large-table", "ten times: MB", memory, nameTenfold, nil, under(100), ""},
		{"kafka-large-table", "retained: rate ÷ normal", rate, nameRetained, normal, atLeast(0.8), few},
		{"kafka-large-table", "retained: memory ÷ normal", memory, nameRetained, normal, atMost(1.25), few},
		{"kafka-large-table", "retained: MB", memory, nameRetained, nil, under(100), few},
		{"rabbitmq-idle", "WAL records", walRecords, nameRelay, nil, atMost(0), ""},
		{"rabbitmq-idle", "transaction ids", transactionIDs, nameRelay, nil, atMost(0), ""},
		{"rabbitmq-idle", "the relay's % of a core", idleCPU, nameRelay, nil, under(1), ""},
	}...)
}

func (t target) judge(r result) (measured series, verdict string) {
	measured = r.values(t.metric, t.contender)
	if t.references != nil {
		measured = r.ratios(t.metric, t.contender, t.references...)
	}
	switch {
	case len(r.failures) > 0:
		return measured, "**failed**"
	case len(measured) == 0:
		return nil, "not run"
	case !t.bound.holds(measured.median()):
		return measured, "**missed**"
	case t.reduced != "":
		return measured, "met in part: " + t.reduced
	}
	return measured, "met"
}

func (o options) targetsMarkdown(results []result) string {
	rows := [][]string{{"Scenario", "Measure", "Target", "Measured", "Verdict"}}
	for _, t := range o.targets() {
		if i := slices.IndexFunc(results, func(r result) bool { return r.name == t.scenario }); i >= 0 {
			measured, verdict := t.judge(results[i])
			rows = append(rows, []string{t.scenario, t.about, t.bound.text, measured.String(), verdict})
		}
	}
	if len(rows) == 1 {
		return ""
	}
	text := "## Targets\n\n"
	if o.scale < 1 {
		text += fmt.Sprintf("Sizes were scaled by %g, so these verdicts say little.\n\n", o.scale)
	}
	return text + table(rows) + "\n"
}
