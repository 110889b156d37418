// Command webhook is an endpoint for RELAY_SINK=webhook. It checks each
// signature with the Standard Webhooks library, and prints the message.
package main

import (
	"io"
	"log"
	"net/http"
	"os"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
)

func main() {
	verifier, err := standardwebhooks.NewWebhook(os.Getenv("RELAY_WEBHOOK_SECRET"))
	if err != nil || len(os.Args) != 2 {
		log.Fatal("usage: RELAY_WEBHOOK_SECRET=whsec_... webhook HOST:PORT")
	}
	http.HandleFunc("POST /", func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 1<<20))
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		// A 401 costs the message no attempt, so it outlasts a wrong secret.
		if err := verifier.Verify(body, r.Header); err != nil {
			http.Error(w, err.Error(), http.StatusUnauthorized)
			return
		}
		// A real endpoint commits its work before it answers, and skips an id that it has seen.
		log.Printf("verified %q on %q: %#q", r.Header.Get("webhook-id"), r.Header.Get("outbox-topic"), body)
	})
	server := http.Server{Addr: os.Args[1], ReadTimeout: time.Minute}
	log.Fatal(server.ListenAndServe())
}
