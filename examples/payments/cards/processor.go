package main

import (
	"encoding/json"
	"net/http"
	"sync"
)

const maxRequestBytes, maxCharges = 4096, 1_000_000

type charge struct {
	ID    int   `json:"id"`
	Order int64 `json:"order"`
	Cents int   `json:"cents"`
}

type idempotencyKey struct{ merchant, key string }

type processor struct {
	mu      sync.Mutex
	lastID  int
	charges map[string][]charge // by merchant
	answers map[idempotencyKey]charge
}

func newProcessor() http.Handler {
	p := &processor{charges: map[string][]charge{}, answers: map[idempotencyKey]charge{}}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /{merchant}/charges", p.charge)
	mux.HandleFunc("GET /{merchant}/charges", p.list)
	return mux
}

// charge takes the money, unless the request repeats a key. Then it gives the first answer again.
func (p *processor) charge(w http.ResponseWriter, r *http.Request) {
	var c charge
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxRequestBytes)).Decode(&c); err != nil || c.Cents <= 0 {
		http.Error(w, `expected a body such as {"order": 7, "cents": 1999}`, http.StatusBadRequest)
		return
	}
	key := idempotencyKey{r.PathValue("merchant"), r.Header.Get("Idempotency-Key")}

	p.mu.Lock()
	defer p.mu.Unlock()
	first, repeated := p.answers[key]
	switch {
	case repeated && (first.Order != c.Order || first.Cents != c.Cents):
		http.Error(w, "this Idempotency-Key came before with another charge", http.StatusUnprocessableEntity)
	case repeated:
		_ = json.NewEncoder(w).Encode(first)
	case p.lastID == maxCharges:
		http.Error(w, "the stand-in is full; restart it", http.StatusInsufficientStorage)
	default:
		p.lastID++
		c.ID = p.lastID
		p.charges[key.merchant] = append(p.charges[key.merchant], c)
		if key.key != "" {
			p.answers[key] = c
		}
		_ = json.NewEncoder(w).Encode(c)
	}
}

func (p *processor) list(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	charges := append([]charge{}, p.charges[r.PathValue("merchant")]...)
	p.mu.Unlock()
	_ = json.NewEncoder(w).Encode(charges)
}
