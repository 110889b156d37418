package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/outboxrelay/outbox-relay/inbox"
)

// cards is a client of the card processor.
type cards struct{ url string }

func (c cards) charge(ctx context.Context, idempotencyKey string, order int64, cents int) (id int64, err error) {
	body := strings.NewReader(fmt.Sprintf(`{"order": %d, "cents": %d}`, order, cents))
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url+"/charges", body)
	if err != nil {
		return 0, err
	}
	if idempotencyKey != "" {
		request.Header.Set("Idempotency-Key", idempotencyKey)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(response.Body, 4096))
	switch {
	case err != nil:
		return 0, err
	case response.StatusCode == http.StatusBadRequest || response.StatusCode == http.StatusUnprocessableEntity:
		return 0, fmt.Errorf("%w: the card processor refused the charge: %s", inbox.ErrPermanent, strings.TrimSpace(string(answer)))
	case response.StatusCode != http.StatusOK:
		return 0, fmt.Errorf("the card processor answered %s", response.Status)
	}
	var charge struct {
		ID int64 `json:"id"`
	}
	err = json.Unmarshal(answer, &charge)
	return charge.ID, err
}
