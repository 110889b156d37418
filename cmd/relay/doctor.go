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
			findings, err := examine(cmd, topics)
			if cmd.Context().Err() != nil {
				return errors.New("interrupted before the checks were done")
			}
			if err != nil {
				return err
			}
			d := newDiagnosis(findings)
			return cmp.Or(report(cmd, d, printDiagnosis), attentionIf(d.Failures > 0 || strict && d.Warnings > 0))
		},
	}
	cmd.Flags().StringArrayVar(&topics, "topic", nil, "also check this topic, which no message has yet; may be repeated")
	cmd.Flags().BoolVar(&strict, "strict", false, "exit with 3 on a warning too")
	addJSONFlag(cmd)
	addOutboxFlag(cmd)
	return cmd
}

// examine checks each side whose variable is set. It goes on past a bad setting,
// to whatever does not depend on it. Its error is a mistake in --outbox.
func examine(cmd *cobra.Command, topics []string) ([]doctor.Finding, error) {
	ctx := cmd.Context()
	var receiving receiveSettings
	destinations, settingsErr := loadDestinations()
	t, problems := readTarget(cmd)
	receivingErr, address := config.Load(&receiving), t.Address
	receives := receiving.Source.IsSet()
	hasSink := slices.ContainsFunc(destinations, func(d destination) bool { return d.Sink.IsSet() })
	sends := hasSink || !receives && (t.namesAnOutbox() || !doctor.HasOnlyInbox(ctx, address))

	var findings []doctor.Finding
	var doubts []string
	if sends {
		patient, closeSinks, err := newPatient(destinations, settingsErr == nil, topics)
		defer closeSinks()
		if !hasSink {
			settingsErr = fmt.Errorf("%w; or, to check `relay receive`, set RELAY_SOURCE", settingsErr)
		}
		t.warn = func(doubt string) { doubts = append(doubts, doubt) }
		var findErr error
		if findings, findErr = examineOutboxes(ctx, t, patient); findErr != nil && !errors.Is(findErr, errNoOutbox) {
			return nil, findErr
		}
		problems, doubts = distinct(problems, findErr, settingsErr, err), append(doubts, destinationDoubts(destinations)...)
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
			if !slices.ContainsFunc(findings, f.Repeats) {
				findings = append(findings, f)
			}
		}
	}
	problems = errors.Join(problems, config.Load(&httpSettings{}, &dashboardSettings{}, &logSettings{}))
	return append(checkSettings(problems, doubts), findings...), nil
}

// newPatient also returns the mistakes in the sinks' variables.
func newPatient(destinations []destination, valid bool, topics []string) (patient doctor.Patient, closeSinks func(), err error) {
	opened, closeSinks, err := openSinks(destinations, slog.New(slog.DiscardHandler))
	patient = doctor.Patient{PollOnly: true, Topics: topics}
	for i, d := range destinations {
		if opened[i] != nil && valid {
			_, formatErr := d.formatted(opened[i])
			err = errors.Join(err, formatErr)
		}
		patient.Destinations = append(patient.Destinations, doctor.Destination{Name: cmp.Or(d.Destination.Value, "default"), Sink: opened[i]})
		patient.PollOnly = patient.PollOnly && !d.Notify.Value
	}
	patient.Listen, _ = databaseAddress(&destinations[0].ListenURL) // Load has reported this error
	return patient, closeSinks, err
}

// examineOutboxes checks the brokers even if there is no outbox to check.
func examineOutboxes(ctx context.Context, t *target, patient doctor.Patient) ([]doctor.Finding, error) {
	if len(t.Schemas) == 0 { // the settings that select them are not valid
		return doctor.Examine(ctx, patient), nil
	}
	if !t.Several() {
		place, err := t.one(ctx)
		if err == nil {
			patient, err = patient.At(t.Selection, place)
		}
		if err != nil {
			return nil, err
		}
		return doctor.Examine(ctx, patient), nil
	}
	found, closeAll, err := t.find(ctx)
	if err == nil {
		closeAll()
	} else if !errors.Is(err, errNoOutbox) {
		return nil, err
	}
	return doctor.ExamineAll(ctx, patient, t.Selection, found, t.connections), err
}

func checkSettings(problems error, doubts []string) (findings []doctor.Finding) {
	add := func(severity sinks.Severity, detail, fix string) {
		findings = append(findings, doctor.Finding{Finding: sinks.Finding{Severity: severity, Check: "configuration", Detail: detail, Fix: fix}})
	}
	if problems != nil {
		for problem := range strings.SplitSeq(problems.Error(), "\n") {
			add(sinks.Failure, problem, "Correct it in the environment. `relay run --help` describes each variable.")
		}
	}
	for _, doubt := range doubts {
		add(sinks.Warning, doubt, "Correct it in the environment, unless that is what you meant.")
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
	Severity    sinks.Severity `json:"severity"`
	Check       string         `json:"check"`
	Detail      string         `json:"detail"`
	Fix         string         `json:"fix,omitempty"`
	Outboxes    []string       `json:"outboxes,omitempty"`
	Destination string         `json:"destination,omitempty"`
}

func newDiagnosis(findings []doctor.Finding) (d diagnosis) {
	count := map[sinks.Severity]int{}
	for _, f := range findings {
		d.Findings = append(d.Findings, jsonFinding{f.Severity, f.Check, f.Detail, f.Fix, f.Outboxes, f.Destination})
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
		detail := term.Line(f.Detail)
		if f.Destination != "" {
			detail = "[" + term.Word(f.Destination) + "] " + detail
		}
		if f.Severity == sinks.Fine && len(f.Outboxes) > 0 {
			detail += fmt.Sprintf(" (in %d of the outboxes)", len(f.Outboxes))
		}
		fmt.Fprintf(w, "%-8s %-14s %s\n", severity, f.Check, detail)
		if f.Severity != sinks.Fine && len(f.Outboxes) > 0 {
			fmt.Fprintf(w, "%23s In: %s\n", "", someNames(f.Outboxes))
		}
		if f.Fix != "" {
			fmt.Fprintf(w, "%23s Fix: %s\n", "", term.Line(f.Fix))
		}
	}
	fmt.Fprintf(w, "\n%s, %s.\n", term.Plural(d.Failures, "failure"), term.Plural(d.Warnings, "warning"))
}
