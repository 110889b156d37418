// Command cards stands in for a card processor. It keeps charges in memory and
// honours the header Idempotency-Key.
//
//	POST /{merchant}/charges   {"order": 7, "cents": 1999}
//	GET  /{merchant}/charges
package main

import (
	"flag"
	"log"
	"net/http"
	"time"
)

func main() {
	listen := flag.String("listen", "127.0.0.1:8402", "the address to serve")
	flag.Parse()
	server := &http.Server{Addr: *listen, Handler: newProcessor(), ReadTimeout: time.Minute, WriteTimeout: time.Minute}
	log.Printf("taking charges at http://%s/{merchant}/charges", *listen)
	log.Fatal(server.ListenAndServe())
}
