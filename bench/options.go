package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

type options struct {
	quick, main, list   bool
	only, skip          *regexp.Regexp
	rounds              int
	relay, out, profile string
	env                 []string
	scale               float64
	snapshotRows        int
	snapshotAge         time.Duration
	timeout             time.Duration
	tenants             tenantOptions
}

func parseOptions(args []string) (o options, err error) {
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	pattern := func(into **regexp.Regexp) func(string) error {
		return func(text string) (err error) {
			*into, err = regexp.Compile(text)
			return err
		}
	}
	flags.BoolVar(&o.quick, "quick", false, "run one round of the scenarios that have targets, with smaller tables")
	flags.BoolVar(&o.main, "main", false, "run only what the main targets need, at full size")
	flags.BoolVar(&o.list, "list", false, "list what would run, and stop")
	flags.Func("only", "run the contenders whose scenario/contender matches this `regexp`", pattern(&o.only))
	flags.Func("skip", "leave out those that match this `regexp`", pattern(&o.skip))
	flags.IntVar(&o.rounds, "rounds", 0, "turns for each contender (default 3, or 1 with -quick)")
	flags.StringVar(&o.relay, "relay", "", "the `binary` to measure (default: build this checkout)")
	flags.StringVar(&o.out, "out", "", "write results.md and chart.svg into this `folder`")
	flags.Func("profile", "record each trial with perf, into this `folder`", func(folder string) (err error) {
		o.profile, err = filepath.Abs(folder)
		return err
	})
	flags.Func("env", "give the relay this `NAME=value`; may be repeated", func(setting string) error {
		if !strings.Contains(setting, "=") {
			return errors.New("expected NAME=value")
		}
		o.env = append(o.env, setting)
		return nil
	})
	flags.Float64Var(&o.scale, "scale", 1, "multiply every number of messages by this")
	flags.IntVar(&o.snapshotRows, "snapshot-rows", 0, "rows that pass an open transaction before measuring (default 200000, or 100000 with -quick)")
	flags.DurationVar(&o.snapshotAge, "snapshot-age", 0, "spread those rows over this long (default: as fast as they go)")
	flags.DurationVar(&o.timeout, "timeout", 5*time.Minute, "fail a trial that takes this much longer than -snapshot-age")
	o.tenants.declare(flags)
	_ = flags.Parse(args) // exits on an error

	if o.quick {
		o.rounds, o.snapshotRows = cmp.Or(o.rounds, 1), cmp.Or(o.snapshotRows, 100_000)
	}
	o.rounds, o.snapshotRows = cmp.Or(o.rounds, 3), cmp.Or(o.snapshotRows, 200_000)
	switch {
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q: choose scenarios with -only", flags.Arg(0))
	case o.rounds < 0 || o.snapshotRows < 0 || o.snapshotAge < 0 || o.scale <= 0 || o.timeout <= 0:
		return o, errors.New("-rounds, -scale, -timeout, -snapshot-rows and -snapshot-age must be positive")
	case o.tenants.run && (o.quick || o.main || o.scale != 1):
		return o, errors.New("-tenants does not go with -quick, -main or -scale: make it smaller with the -tenant flags")
	case o.relay != "":
		o.relay, err = filepath.Abs(o.relay)
	}
	return o, errors.Join(err, o.tenants.check())
}

func (o options) selected() (chosen []scenario) {
	for _, s := range o.scenarios() {
		s.contenders = slices.DeleteFunc(s.contenders, func(c contender) bool {
			name := s.name + "/" + c.name
			return o.main && !mainNeeds(s.name, c.name) ||
				o.only != nil && !o.only.MatchString(name) || o.skip != nil && o.skip.MatchString(name)
		})
		if len(s.contenders) > 0 {
			chosen = append(chosen, s)
		}
	}
	return chosen
}
