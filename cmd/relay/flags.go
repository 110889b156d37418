package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/xhit/go-str2duration/v2"

	"github.com/outboxrelay/outbox-relay/internal/outboxdb"
	"github.com/outboxrelay/outbox-relay/internal/term"
)

// refuseEmptyFlags keeps an unset shell variable from widening a filter.
func refuseEmptyFlags(names ...string) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, _ []string) error {
		for _, name := range names {
			if flag := cmd.Flags().Lookup(name); flag != nil && flag.Changed && (flag.Value.String() == "" || flag.Value.String() == "[]") {
				return fmt.Errorf("--%s is empty: give it a value, or leave it out", name)
			}
		}
		return nil
	}
}

// refuseRepeatedFlags is for flags that take one value. The last would win in
// silence, and a repair of two keys would mend one.
func refuseRepeatedFlags(cmd *cobra.Command, args []string) error {
	if cmd.DisableFlagParsing {
		return nil
	}
	flags, given := pflag.NewFlagSet(cmd.Name(), pflag.ContinueOnError), map[string]string{}
	flags.AddFlagSet(cmd.Flags())
	return flags.ParseAll(args, func(flag *pflag.Flag, value string) error {
		_, takesMany := flag.Value.(pflag.SliceValue)
		if earlier, repeated := given[flag.Name]; repeated && earlier != value && !takesMany {
			return fmt.Errorf("--%s takes one value, and was given several: run the command once for each", flag.Name)
		}
		given[flag.Name] = value
		return nil
	})
}

const timeHelp = "Times look like 2026-03-01T09:30:00Z, '2026-03-01 09:30' (UTC) or 2h (that long ago). A message's\n" +
	"time is when it was sent or otherwise finished or, until then, when it was written."

// addFilterFlags adds the flags that select messages of the given statuses.
func addFilterFlags(cmd *cobra.Command, f *outboxdb.Filter, statuses ...string) {
	flags := cmd.Flags()
	flags.StringVar(&f.Topic, "topic", "", "only this topic")
	flags.Func("key", "only this `key`", func(key string) error { f.Key = &key; return nil })
	flags.Func("since", "only from this `time` on", timeFlag(&f.Since, -1))
	flags.Func("until", "only before this `time`", timeFlag(&f.Until, -1))
	if len(statuses) > 0 {
		flags.StringSliceVar(&f.Statuses, "status", nil, "only these, with commas between them: "+strings.Join(statuses, ", "))
		flags.StringVar(&f.Error, "error", "", "only those whose last error has this `text` in it")
		flags.StringVar(&f.ErrorID, "error-id", "", "only those with exactly the error that has this `id` in a list with --group error")
		_ = cmd.RegisterFlagCompletionFunc("status", cobra.FixedCompletions(statuses, cobra.ShellCompDirectiveNoFileComp))
	}
}

func hasFilter(cmd *cobra.Command) bool {
	return slices.ContainsFunc([]string{"topic", "key", "since", "until", "status", "error", "error-id"}, cmd.Flags().Changed)
}

// timeFlag parses a time, or a duration back (-1) or on (1) from now.
func timeFlag(to *time.Time, direction int) func(string) error {
	return func(text string) (err error) {
		*to, err = parseTime(text, time.Now(), direction)
		return err
	}
}

func parseTime(text string, now time.Time, direction int) (time.Time, error) {
	text = strings.Trim(text, " \t\r\n\"'")
	if strings.EqualFold(text, "now") {
		return now, nil
	}
	length := text
	if direction < 0 {
		length = strings.TrimPrefix(strings.TrimSuffix(text, " ago"), "-")
	}
	if d, err := str2duration.ParseDuration(length); err == nil {
		return now.Add(time.Duration(direction) * d), nil
	}
	stamp := strings.Replace(strings.TrimSuffix(strings.ToUpper(text), " UTC"), " ", "T", 1)
	for _, clock := range []string{"T15:04:05", "T15:04", ""} {
		for _, zone := range []string{"Z07:00", "Z0700", "Z07", ""} {
			// A zero time would read as no limit.
			if t, err := time.Parse(time.DateOnly+clock+zone, stamp); err == nil && t.Year() > 1 && (clock != "" || zone == "") {
				return t, nil
			}
		}
	}
	return time.Time{}, errors.New("expected a time such as 2026-03-01T09:30:00Z, or a duration such as 90m or 2d")
}

// keyText tells an empty key from none.
func keyText(key *string, most int) string {
	switch {
	case key == nil:
		return ""
	case *key == "":
		return `""`
	}
	return term.Cut(*key, most)
}
