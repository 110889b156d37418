// Command bench measures the relay beside its peers on real servers. README.md has the method.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

func main() {
	log.SetFlags(0)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		log.Fatal("bench: ", err)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) == 3 && args[0] == forwarderCommand {
		return runForwarder(ctx, args[1], args[2])
	}
	o, err := parseOptions(args)
	if err != nil {
		return err
	}
	scenarios := o.selected()
	if len(scenarios) == 0 {
		return errors.New("nothing matches; -list shows the names, and -quick has fewer")
	}
	if o.list {
		for _, s := range scenarios {
			for _, c := range s.contenders {
				fmt.Println(s.name + "/" + c.name)
			}
		}
		return nil
	}
	for _, folder := range []string{o.out, o.profile} {
		if err := os.MkdirAll(cmp.Or(folder, "."), 0o755); err != nil {
			return err
		}
	}
	b := &bench{options: o}
	defer b.close()
	if err := b.start(ctx); err != nil {
		return err
	}
	return b.runAll(ctx, scenarios)
}

func (b *bench) runAll(ctx context.Context, scenarios []scenario) (err error) {
	start := time.Now()
	var results []result
	var setting string
	var failures int
	for _, s := range scenarios {
		if err := b.release(ctx); err != nil {
			return err
		}
		if _, err := b.broker(ctx, s.broker); err != nil {
			return err
		}
		r, err := b.runScenario(ctx, s)
		if err != nil {
			return err
		}
		fmt.Print(r.markdown())
		results, failures = append(results, r), failures+len(r.failures)
		if setting, err = b.setting(ctx); err != nil {
			return err
		}
		// After each scenario, so that an interrupted run keeps what it has.
		if err := b.save(setting, results); err != nil {
			return err
		}
	}
	fmt.Print(b.targetsMarkdown(results), setting)
	log.Printf("took %s", time.Since(start).Round(time.Second))
	if failures > 0 {
		return fmt.Errorf("%d trials failed", failures)
	}
	return nil
}

// runScenario starts each round with the next contender, so that none always goes first.
func (b *bench) runScenario(ctx context.Context, s scenario) (result, error) {
	r := result{scenario: s}
	for round := range b.rounds {
		samples := map[string]sample{}
		for turn := range s.contenders {
			c := s.contenders[(round+turn)%len(s.contenders)]
			if round > 0 && slices.Contains(s.once, c.name) {
				continue
			}
			label, start := fmt.Sprintf("%s/%s, round %d", s.name, c.name, round+1), time.Now()
			measured, err := b.try(ctx, s, c)
			if ctx.Err() != nil {
				return r, context.Cause(ctx)
			}
			if err != nil {
				log.Printf("%s: %v", label, err)
				summary, _, _ := strings.Cut(err.Error(), "\n")
				r.failures = append(r.failures, label+": "+summary)
				continue
			}
			samples[c.name] = measured
			log.Printf("%s: %s %s (took %.1f s)", label, s.headline, number(measured[s.headline]), time.Since(start).Seconds())
		}
		subtractNoOutbox(samples)
		r.rounds = append(r.rounds, samples)
	}
	return r, nil
}

// setting says where and how the figures were taken.
func (b *bench) setting(ctx context.Context) (string, error) {
	machine, err := b.describe(ctx)
	settings := "its default settings"
	if len(b.env) > 0 {
		settings = "`" + strings.Join(b.env, " ") + "`"
	}
	return fmt.Sprintf("%s. The relay had %s. Rounds: %d; figures are medians, with the range in brackets.\n",
		machine, settings, b.rounds), err
}

func (b *bench) save(setting string, results []result) error {
	if b.out == "" {
		return nil
	}
	text := "# Benchmark results\n\n" + setting + "\n![The results as bars](chart.svg)\n\n" + b.targetsMarkdown(results)
	for _, r := range results {
		text += r.markdown()
	}
	return errors.Join(
		os.WriteFile(filepath.Join(b.out, "results.md"), []byte(text), 0o644),
		os.WriteFile(filepath.Join(b.out, "chart.svg"), []byte(chart(results)), 0o644))
}
