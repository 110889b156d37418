package main

import (
	"math/rand/v2"
	"time"
)

// target is what a fault hits.
type target string

const (
	aRelay    target = "a relay"
	theHolder target = "the relay that holds the destination"
	aConsumer target = "a consumer"
	aReceiver target = "a receiver"
	aWorker   target = "a worker"
	database  target = "PostgreSQL"
	leader    target = "the broker's leader"
	aNode     target = "a broker node"
	allNodes  target = "all broker nodes"
	theOutbox target = "the outbox"
)

// harm is what a fault does. Those that cut off hit a client's own links, or
// all clients' links to a server.
type harm string

const (
	kill    harm = "kill"
	restart harm = "restart"
	freeze  harm = "freeze"
	// reset closes connections, and refuses new ones.
	reset harm = "reset the links of"
	// delay holds traffic back and delivers it late, even if its sender has given up.
	delay harm = "delay the traffic of"
	// drop holds traffic back and then loses it with the connections.
	drop harm = "drop the traffic of"
	// These part a client from one side only.
	delayBroker  harm = "delay the broker traffic of"
	dropBroker   harm = "drop the broker traffic of"
	dropDatabase harm = "drop the database traffic of"
	// killInFlight kills a client while it waits for the broker.
	killInFlight harm = "kill in flight"
	// killUnmarked kills one that may have sent what it cannot mark.
	killUnmarked harm = "kill before the mark"
	// These two are the operator's commands, given in the midst of the faults.
	replay         harm = "replay from"
	pauseAndResume harm = "pause and resume"
)

type kind struct {
	harm   harm
	target target
}

type fault struct {
	kind
	pause  time.Duration // after the last fault of its track was healed
	length time.Duration
	pick   int // which client or node, modulo their number
}

var (
	clientKinds = []kind{
		{kill, aRelay}, {killInFlight, aRelay}, {restart, aRelay}, {freeze, aRelay},
		{reset, aRelay}, {drop, aRelay}, {delayBroker, aRelay}, {dropDatabase, aRelay},
		{kill, aConsumer}, {restart, aConsumer}, {freeze, aConsumer},
		{reset, aConsumer}, {delayBroker, aConsumer}, {dropDatabase, aConsumer},
	}
	serverKinds = []kind{
		{kill, leader}, {kill, database},
		{kill, leader}, {freeze, leader}, {delay, leader}, {kill, aNode}, {restart, aNode},
		{kill, allNodes}, {freeze, allNodes}, {drop, allNodes},
		{restart, database}, {freeze, database}, {drop, database},
	}
	receivingKinds = []kind{
		{kill, aWorker}, {kill, aReceiver},
		{freeze, aWorker}, {restart, aWorker}, {dropDatabase, aWorker},
		{freeze, aReceiver}, {restart, aReceiver}, {reset, aReceiver}, {delayBroker, aReceiver}, {dropDatabase, aReceiver},
	}
	operatorKinds = []kind{{replay, theOutbox}, {pauseAndResume, theOutbox}}
)

const shortestFault, longestFault = time.Second, 12 * time.Second

// schedule returns tracks that run side by side, so that a fault of a client can
// meet one of a server, and both a command of the operator. Each has more faults
// than the run has time for.
func schedule(seed uint64, duration time.Duration) [][]fault {
	// A short run is denser, to get through more kinds.
	pause := min(max(duration/120, 2*time.Second), 10*time.Second)
	return [][]fault{
		track(rand.New(rand.NewPCG(seed, 1)), clientKinds, 0, pause, duration),
		// The shortest run still kills the leader, and next PostgreSQL.
		track(rand.New(rand.NewPCG(seed, 2)), serverKinds, 2, 3*pause, duration),
		track(rand.New(rand.NewPCG(seed, 3)), operatorKinds, 1, 3*pause, duration),
		track(rand.New(rand.NewPCG(seed, 4)), receivingKinds, 2, pause, duration),
	}
}

// track deals from a shuffled deck, so every kind comes before any comes again.
// The first few cards of the first deck stay in place.
func track(random *rand.Rand, kinds []kind, fixed int, pause, duration time.Duration) []fault {
	between := func(least, most time.Duration) time.Duration {
		return (least + time.Duration(random.Int64N(int64(most-least)))).Round(time.Millisecond)
	}
	var faults []fault
	for spent := time.Duration(0); spent < duration; fixed = 0 {
		deck := append([]kind(nil), kinds...)
		loose := deck[fixed:]
		random.Shuffle(len(loose), func(i, j int) { loose[i], loose[j] = loose[j], loose[i] })
		for _, k := range deck {
			f := fault{k, between(pause/2, pause*3/2), between(shortestFault, longestFault), random.IntN(relays * consumers * nodes)}
			faults, spent = append(faults, f), spent+f.pause+f.length
		}
	}
	return faults
}
