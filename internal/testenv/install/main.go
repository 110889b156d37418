// Command install installs the servers named as arguments, or all of them.
// Running it before the tests shows notices and prompts that go test would hide.
package main

import (
	"context"
	"errors"
	"log"
	"os"

	"github.com/outboxrelay/outbox-relay/internal/testenv"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("testenv: ")
	servers := os.Args[1:]
	if len(servers) == 0 {
		servers = testenv.Servers()
	}
	for _, server := range servers {
		if err := testenv.Install(context.Background(), server); errors.Is(err, testenv.ErrStandIn) {
			log.Print(err)
		} else if err != nil {
			log.Fatal(err)
		}
	}
}
