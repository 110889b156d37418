package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/outboxrelay/outbox-relay/internal/config"
	"github.com/outboxrelay/outbox-relay/internal/doctor"
	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
	"github.com/outboxrelay/outbox-relay/sinks"
)

func doctorCommand() *cobra.Command {
	var topics []string
	var strict bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the settings, database and broker, and say how to mend them",
		Long: "Check the settings, database and broker that `relay run` would use, so give it the same environment.\n" +
			"With RELAY_SOURCE it checks those of `relay receive`, and on a database with only an inbox it needs neither.\n" +
			"It publishes nothing and creates nothing. It exits with 3 if a check fails.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			d := newDiagnosis(examine(cmd.Context(), topics))
			if cmd.Context().Err() != nil {
				return errors.New("interrupted before the checks were done")
			}
			return cmp.Or(report(cmd, d, printDiagnosis), attentionIf(d.Failures > 0 || strict && d.Warnings > 0))
		},
	}
	cmd.Flags().StringArrayVar(&topics, "topic", nil, "also check this topic, which no message has yet; may be repeated")
	cmd.Flags().BoolVar(&strict, "strict", false, "exit with 3 on a warning too")
	addJSONFlag(cmd)
	return cmd
}

// examine checks each side whose variable is set. It goes on past a bad setting,
// to whatever does not depend on it.
func examine(ctx context.Context, topics []string) []sinks.Finding {
	var database databaseSettings
	var receiving receiveSettings
	destinations, settingsErr := loadDestinations()
	problems, receivingErr := config.Load(&database), config.Load(&receiving)
	address, _ := databaseAddress(&database.URL) // Load has reported this error
	receives := receiving.Source.IsSet()
	hasSink := slices.ContainsFunc(destinations, func(d destination) bool { return d.Sink.IsSet() })
	sends := hasSink || !receives && !doctor.HasOnlyInbox(ctx, address)

	var findings []sinks.Finding
	if sends {
		if !hasSink {
			settingsErr = fmt.Errorf("%w; or, to check `relay receive`, set RELAY_SOURCE", settingsErr)
		}
		for _, d := range destinations {
			found, err := examineRelay(ctx, address, d, settingsErr == nil, topics)
			findings, problems = append(findings, found...), distinct(problems, settingsErr, err)
		}
	}
	if receives || !sends {
		patient := doctor.InboxPatient{Database: address, Consumer: receiving.Consumer.Value, MaxWaiting: receiving.MaxWaiting.Value}
		from, err := receiving.source(slog.New(slog.DiscardHandler))
		if err = errors.Join(receivingErr, err); err == nil {
			patient.Source = from.inspect
		} else if receives {
			problems = errors.Join(problems, err)
		}
		for _, f := range doctor.ExamineInbox(ctx, patient) {
			if !slices.Contains(findings, f) {
				findings = append(findings, f)
			}
		}
	}
	return append(checkSettings(errors.Join(problems, config.Load(&httpSettings{}, &dashboardSettings{}, &logSettings{}))), findings...)
}

// examineRelay also returns the mistakes in the sink's variables.
func examineRelay(ctx context.Context, database outboxdb.Address, settings destination, valid bool, topics []string) ([]sinks.Finding, error) {
	sink, err := settings.openSink(slog.New(slog.DiscardHandler))
	if sink != nil {
		defer func() { _ = sink.Close() }()
		if valid {
			_, err = settings.formatted(sink)
		}
	}
	patient := doctor.Patient{
		Database: database, Destination: cmp.Or(settings.Destination.Value, "default"), PollOnly: !settings.Notify.Value, Sink: sink, Topics: topics,
	}
	patient.ListenURL, _, _ = settings.ListenURL.Postgres() // Load has reported this error
	return doctor.Examine(ctx, patient), err
}

func checkSettings(problems error) (findings []sinks.Finding) {
	add := func(severity sinks.Severity, detail, fix string) {
		findings = append(findings, sinks.Finding{Severity: severity, Check: "configuration", Detail: detail, Fix: fix})
	}
	if problems != nil {
		for problem := range strings.SplitSeq(problems.Error(), "\n") {
			add(sinks.Failure, problem, "Correct it in the environment. `relay run --help` describes each variable.")
		}
	}
	for _, stranger := range strangers() {
		add(sinks.Warning, stranger.Name+" is unknown, and ignored", "Remove it, or rename it if you meant "+stranger.Nearest+".")
	}
	if findings == nil {
		add(sinks.Fine, "every variable is valid", "")
	}
	return findings
}

type diagnosis struct {
	Failures int           `json:"failures"`
	Warnings int           `json:"warnings"`
	Findings []jsonFinding `json:"findings"`
}

type jsonFinding struct {
	Severity sinks.Severity `json:"severity"`
	Check    string         `json:"check"`
	Detail   string         `json:"detail"`
	Fix      string         `json:"fix,omitempty"`
}

func newDiagnosis(findings []sinks.Finding) (d diagnosis) {
	count := map[sinks.Severity]int{}
	for _, f := range findings {
		d.Findings = append(d.Findings, jsonFinding(f))
		count[f.Severity]++
	}
	d.Failures, d.Warnings = count[sinks.Failure], count[sinks.Warning]
	return d
}

func printDiagnosis(w io.Writer, d diagnosis) {
	for _, f := range d.Findings {
		severity := string(f.Severity)
		if f.Severity != sinks.Fine {
			severity = strings.ToUpper(severity)
		}
		fmt.Fprintf(w, "%-8s %-14s %s\n", severity, f.Check, term.Line(f.Detail))
		if f.Fix != "" {
			fmt.Fprintf(w, "%23s Fix: %s\n", "", term.Line(f.Fix))
		}
	}
	fmt.Fprintf(w, "\n%s, %s.\n", term.Plural(d.Failures, "failure"), term.Plural(d.Warnings, "warning"))
}
