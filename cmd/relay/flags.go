package main

import (
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// refuseEmptyFlags keeps an unset shell variable from widening a filter.
func refuseEmptyFlags(cmd *cobra.Command, _ []string) error {
	for _, name := range []string{"destination", "status", "topic", "error"} {
		if flag := cmd.Flags().Lookup(name); flag != nil && flag.Changed && (flag.Value.String() == "" || flag.Value.String() == "[]") {
			return fmt.Errorf("--%s is empty: give it a value, or leave it out", name)
		}
	}
	return nil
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
