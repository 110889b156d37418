// Chaos runs writers, relays, consumers and an operator against real servers,
// breaks them on a seeded schedule, heals them, and checks the guarantees.
// test/README.md describes it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	shortestRun, longestRun = 10 * time.Second, 4 * time.Hour
	// The checker keeps every message in memory.
	mostMessages = 10_000_000
)

type options struct {
	duration     time.Duration
	seed         uint64
	rate         int
	tenants      int
	transactions int
	sinks        []string
	planted      bool
}

func main() {
	runtime.GOMAXPROCS(1) // the links forward many small packets, and one thread does that cheapest
	log.SetOutput(os.Stdout)
	log.SetFlags(log.Ltime | log.Lmicroseconds)
	o, err := parse(os.Args[1:])
	if err != nil {
		fmt.Fprintln(os.Stderr, "chaos:", err)
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	check := checkSinks
	if o.planted {
		check = checkPlanted
	} else if o.transactions > 0 {
		check = checkOnce
	}
	log.Printf("seed %d", o.seed)
	summary, passed, err := check(ctx, o)
	stop()
	word := "PASS"
	if err != nil {
		log.Print(err)
		word, summary = "ERROR", "the run did not finish; see above"
	} else if !passed {
		word = "FAIL"
	}
	fmt.Printf("%s seed=%d %s\n", word, o.seed, summary)
	if word != "PASS" {
		os.Exit(1)
	}
}

// parse takes an empty seed or sink for none, as make passes an unset variable.
func parse(args []string) (o options, err error) {
	flags := flag.NewFlagSet("chaos", flag.ExitOnError)
	flags.DurationVar(&o.duration, "duration", 2*time.Minute, "how long to write and break things, on each broker")
	flags.IntVar(&o.rate, "rate", 330, "committed messages a second")
	flags.IntVar(&o.tenants, "tenants", 0, "how many more outboxes the relays serve, which are created and dropped meanwhile")
	flags.BoolVar(&o.planted, "planted", false, "build the product with known faults, and demand that each is caught")
	flags.IntVar(&o.transactions, "transactions", 0, "use Kafka's transactions until this many faults are over, and demand each row once")
	seed := flags.String("seed", "", "the seed of the schedule (default: random)")
	sink := flags.String("sink", "", "rabbitmq or kafka (default: one after the other)")
	_ = flags.Parse(args) // it exits on an error

	o.seed, o.sinks = rand.Uint64N(1e9), []string{"rabbitmq", "kafka"}
	if text := strings.TrimSpace(*seed); text != "" {
		if o.seed, err = strconv.ParseUint(text, 10, 64); err != nil {
			return o, fmt.Errorf("the seed must be a whole number, not %q", text)
		}
	}
	if name := strings.ToLower(strings.TrimSpace(*sink)); clusters[name] != nil {
		o.sinks = []string{name}
	} else if name != "" {
		return o, fmt.Errorf("the sink must be rabbitmq or kafka, not %q", name)
	}
	switch {
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q; see -help", flags.Arg(0))
	case o.duration < shortestRun || o.duration > longestRun:
		return o, fmt.Errorf("the duration must be from %s to %s", shortestRun, longestRun)
	case o.tenants != 0 && (o.tenants < 2 || o.tenants > mostTenants || o.planted):
		return o, fmt.Errorf("the tenants must be from 2 to %d, and do not go with -planted", mostTenants)
	case o.transactions != 0 && (o.transactions < 0 || o.transactions > mostOnceFaults || o.planted || o.tenants != 0 || !slices.Contains(o.sinks, "kafka")):
		return o, fmt.Errorf("-transactions takes up to %d faults, on Kafka and without -planted or -tenants", mostOnceFaults)
	case o.rate < 1 || float64(o.rate)*o.duration.Seconds() > mostMessages:
		return o, fmt.Errorf("the rate must be at least 1, and give at most %d messages in the duration", mostMessages)
	}
	return o, nil
}

func checkSinks(ctx context.Context, o options) (summary string, passed bool, err error) {
	binaries, err := build(ctx, nil)
	if err != nil {
		return "", false, err
	}
	defer binaries.Close()
	var summaries []string
	passed = true
	for _, sink := range o.sinks {
		servers, err := startServers(ctx, sink)
		if err != nil {
			return "", false, err
		}
		result, err := servers.run(ctx, scenario{
			binaries: binaries.Dir(), seed: o.seed, duration: o.duration, rate: o.rate, tenantCount: o.tenants,
			tracks: schedule(o.seed, o.duration), unsendableOneIn: 1000, lostAfter: time.Minute,
		})
		servers.close()
		if err != nil {
			return "", false, errors.Join(fmt.Errorf("%s: %w", sink, err), context.Cause(ctx))
		}
		summaries, passed = append(summaries, sink+": "+result.String()), passed && result.passed()
	}
	return strings.Join(summaries, "; "), passed, nil
}
